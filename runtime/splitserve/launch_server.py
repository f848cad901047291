"""`python -m splitserve.launch_server` is `splitserve serve`, under the name that SGLang's scripts use."""

import sys

from splitserve.launch.serve import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
