"""A cluster's worker, as the others and its admins see it."""

import msgspec

from warmcell.errors import Unavailable

MOVING = "moving"  # the `limit` of a refusal after which nothing has been done, and another worker may do it


def moving(cause: str = "the kernel is moving to another worker") -> Unavailable:
    return Unavailable(f"{cause}; try again", MOVING)


class Occupancy(msgspec.Struct, frozen=True, kw_only=True):
    running: int = 0  # kernels, and so no spares
    max_running: int = 0  # for each limit, 0 is none
    memory_mib: int = 0
    max_memory_mib: int = 0

    @property
    def load(self) -> float:
        """The larger share that is in use, of its VMs or of its memory."""
        parts = (self.running, self.max_running), (self.memory_mib, self.max_memory_mib)
        return max(used / most if most else 0.0 for used, most in parts)

    def has_room(self, memory_mib: int) -> bool:
        parts = (self.running + 1, self.max_running), (self.memory_mib + memory_mib, self.max_memory_mib)
        return all(not most or needed <= most for needed, most in parts)


class WorkerModel(Occupancy, frozen=True):
    id: str
    url: str
    platform: str  # workers that have the same can resume each other's kernels
    draining: bool = False  # or for another reason it takes no kernels
