"""NVRTC as a command: `nvrtc_command.py SOURCE OUTPUT OPTION...`. It imports nothing of ours, to start quickly."""

import sys
from pathlib import Path


def main(source: str, output: str, *options: str) -> int:
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(Path(source).read_bytes(), source.encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    sys.stderr.buffer.write(log.rstrip(b"\0"))
    if status:
        return 1
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    Path(output).write_bytes(cubin)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
