"""Runs a GEMM on the emulator and checks its result. Only this part knows of problems and launches."""
