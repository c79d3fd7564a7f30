#!/bin/sh
# Runs `mmatune checklist` from the wheels beside this file, with no network. The options are that command's.
# It leaves one archive, and resumes from it.
set -eu
wheels=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
for package in numpy scipy; do
  if ! "$python" -P -c "import $package"; then
    echo "checklist.sh: $python cannot import $package, which the wheels leave out for its size." \
      "Install it, or set PYTHON to a Python that has it." >&2
    exit 2
  fi
done
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM

"$python" -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir --disable-pip-version-check \
  --target "$work/site" "$wheels"/*.whl
PYTHONPATH="$work/site${PYTHONPATH:+:$PYTHONPATH}" "$python" -P -m mmatune checklist \
  --out "$work/records" --archive mmatune-records.tar.gz \
  --tests "$wheels/checkout/tests" --commit "$(cat "$wheels/checkout/COMMIT")" "$@"
