"""Only moves bytes: python -m benchmarks.copy_bytes FOLDER OUTPUT BYTES"""

import sys
from pathlib import Path

if __name__ == "__main__":
    folder, output, left = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    output.mkdir()
    with (output / "bytes").open("wb") as target:
        for path in folder.rglob("*optim_states.pt"):
            with path.open("rb") as source:
                while block := source.read(min(left, 4 << 20)):
                    left -= target.write(block)
