"""Gives a new file the permissions of the one that it replaces."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

_ACL = "system.posix_acl_access"


def inherit(new: Path, old: Path) -> None:
    """Its owner, group, access list and mode. If the group cannot be kept, the new one gets no access."""
    status = old.stat()
    for owner in status.st_uid, -1:  # only root can give a file away
        with contextlib.suppress(OSError):
            os.chown(new, owner, status.st_gid)
            break
    with contextlib.suppress(OSError):  # there may be no list
        os.removexattr(new, _ACL)
    with contextlib.suppress(OSError):
        os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    now = new.stat()
    mode = stat.S_IMODE(status.st_mode) & ~(0 if now.st_gid == status.st_gid else stat.S_IRWXG)
    if stat.S_IMODE(now.st_mode) != mode:  # a file system without modes refuses any change
        new.chmod(mode)
