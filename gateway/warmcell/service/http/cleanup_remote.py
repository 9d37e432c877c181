"""Stops a remote kernel once the process that made it has ended, even if that was killed.

Run as a script. Its stdin is a pipe from that process, with the kernel's URL and a token in it.
"""

import sys


def main() -> None:
    url, token = sys.stdin.read().split()

    import urllib.request  # only now: this starts while a user waits for a first result

    request = urllib.request.Request(url, method="DELETE", headers={"Authorization": f"token {token}"})
    urllib.request.urlopen(request, timeout=30).close()


if __name__ == "__main__":
    main()
