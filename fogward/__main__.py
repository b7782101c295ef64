import sys

# `python -m` puts the working directory first on `sys.path`, where a user's `pipelines/` package
# would shadow Fogward's.
if not sys.flags.safe_path:
    sys.path.append(sys.path.pop(0))

from fogward.cli import main

main()
