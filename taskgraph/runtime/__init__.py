"""The machine that a run uses: devices, threads, memory, memory maps and progress output."""
