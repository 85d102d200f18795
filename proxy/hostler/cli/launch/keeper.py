"""`keeper.py LOCK COMMAND...` runs a Hostler until it ends, or until no launch holds the lock any more.

It is run as a script, and imports nothing of Hostler's, so that it takes little memory. sharing.py has the theory.
"""

import fcntl
import subprocess
import sys
from pathlib import Path
from threading import Thread


def main() -> None:
    lock_path, *command = sys.argv[1:]
    with Path(lock_path).open("a") as lock, subprocess.Popen(command) as hostler:

        def stop_when_unused() -> None:
            # The lock is kept until the Hostler has ended, so that no new launch finds one that is stopping.
            fcntl.flock(lock, fcntl.LOCK_EX)
            hostler.terminate()

        Thread(target=stop_when_unused, daemon=True).start()
        hostler.wait()


if __name__ == "__main__":
    main()
