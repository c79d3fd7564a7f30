"""What makes four files one kernel's. Writing a bundle is in `export`, and reading one in `loaded`."""

BEST, LAUNCH, PTX, CUBIN = "best.json", "launch.json", "kernel.ptx", "kernel.cubin"
FILES = (PTX, CUBIN, LAUNCH, BEST)
PTX_START = "// mmatune: "
