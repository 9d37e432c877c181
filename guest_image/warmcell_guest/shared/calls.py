"""What the host can ask of the agent. Both sides are type-checked against these classes.

A call goes on the Link's AGENT lane, as the JSON object `{"id", "call", "args"}` and then its `bytes` fields.
Its answer is `{"id", "result"}` or `{"id", "error", "errno"}`; a result of `bytes` is a part of its own.
The one message that is not an answer is `{"exit"}`. A stream's request is `{"call", "args"}`.

A suspended kernel keeps its agent, so none of these names can change. A new call names the capability that
it `needs`. A new field needs a default, and is sent only when it has another value.
"""

import struct
from typing import Literal, NamedTuple, NotRequired, TypedDict

from warmcell_guest.shared.requests import Call, StreamRequest
from warmcell_guest.shared.wire import Capability

MAX_PROCESSES = 64  # that the agent has on record. One that has ended makes way for a new one
PAGE_OF_ENTRIES = 1000
REMOVED, NEW_FOLDER, NEW_LINK = -1, -2, -3  # as a ChangedFile's size

CONNECTED = b"+"

# A record of a process's output: its channel, its offset in all of the output, and the length of its data.
OUTPUT_RECORD = struct.Struct("!BQI")
EXIT, STDOUT, STDERR = range(3)  # channels. The data of EXIT is the return code, in decimal


class Names(TypedDict):
    hostname: str
    machine_id: str
    boot_id: str


class FileInfo(TypedDict):
    name: str
    type: Literal["file", "folder", "link", "other"]
    size: int
    modified: float
    mode: NotRequired[int]
    uid: NotRequired[int]
    gid: NotRequired[int]
    target: NotRequired[str]  # of a link that StatPath finds at an absolute path


class Project(TypedDict):
    """Where a client's shared folder is, and the notebook in it."""

    root: str  # its absolute path on the client's host
    notebook_folder: str  # from there; "" for the root itself


class ChangedFile(NamedTuple):
    path: str
    size: int  # or REMOVED, NEW_FOLDER or NEW_LINK, which only the client of a Project is told of
    modified_ns: int


class ProcessInfo(TypedDict):
    id: str
    pid: int
    command: str  # its start, if it is long
    pty: bool
    started: float
    returncode: int | None  # negative for a signal
    output_bytes: int


class InUse(TypedDict):
    """Which of the packages that an install replaces the kernel process has imported."""

    preloaded: list[str]  # by its template, so that no restart would load another version
    imported: list[str]  # since then


class Hazards(TypedDict):
    """Each is a list of variables' names."""

    generators: list[str]
    secrets: list[str]


class PipAnswer(TypedDict):
    ok: bool
    text: str  # for the user


# The guest as a whole


class Identify(Call[None], name="identify"):
    """Make this clone unique. The host sends it nothing else until this is answered."""

    entropy: bytes
    now_ns: int
    names: Names
    session: str
    env: dict[str, str] | None = None  # None for a copy of a kernel that is in use
    used_disk: bool = False
    share_with: str | None = None
    keep_random_state: bool = False
    is_from_state: bool = False  # a saved one, whose `env` and doors give way to this kernel's
    keep_home: bool = False
    hook: str = "on_clone"


class RunHook(Call[None], name="hook"):
    """Run one of the recipe's hooks in the kernel process."""

    hook: str


class Wake(Call[None], name="wake"):
    """Set the clock, after the guest has stood still."""

    now_ns: int


class Flush(Call[None], name="flush"):
    """Bring the disk up to date."""


class DropCache(Call[None], name="drop_cache", needs=Capability.SHARED_DATA):
    """After a Flush: free the cache of the user's files, if it is large, so that no snapshot holds it."""


class FindHazards(Call[Hazards], name="find_hazards", needs=Capability.SHARED_DATA):
    """Look for what the user may not want every copy of this kernel to have."""


class MountDatasets(Call[None], name="mount_datasets", needs=Capability.SHARED_DATA):
    """Show each under DATASETS, unless it is there. The names are in the order of their slots."""

    names: list[str]


class Settle(Call[None], name="settle"):
    """Arrange memory so that clones are cheap. It is a template's last step."""


class ShutDown(Call[None], name="halt"):
    """End the user's processes, giving ipykernel `grace` seconds to close its files.

    If the files cannot be saved as they are, this fails before it ends anything.
    """

    grace: float


class Signal(Call[None], name="signal"):
    """Signal ipykernel's process group."""

    number: int


class InterruptCell(Call[None], name="interrupt_cell", needs=Capability.CELLS):
    """Send SIGINT to ipykernel's process group, but for what was running before the host's latest cell."""


class CpuSeconds(Call[float], name="cpu_seconds"):
    """What the user's processes have used. It is quick and every agent has it, so it is the ping too."""


# /workspace


class ChangedFiles(Call[list[ChangedFile]], name="changed_files"):
    """The next of the files that have changed since the last call with this `since`.

    That is "cell", "share", or a name given to TrackChanges. If the files cannot be saved this fails, and
    the next call reports them.
    """

    since: str = "cell"


class TrackChanges(Call[None], name="track_changes", needs=Capability.PROCESSES):
    """Begin another list for ChangedFiles, which is empty now."""

    since: str


class UntrackChanges(Call[None], name="untrack_changes", needs=Capability.PROCESSES):
    since: str


class Refresh(Call[None], name="refresh"):
    """The shared folder has newer files than our `superseded` ones, and other names in `touched`."""

    superseded: list[str]
    touched: list[str]


class OpenProject(Call[None], name="open_project", needs=Capability.PROJECTS):
    """Show the shared folder at its own path, and move the kernel into it. A second call does nothing.

    From here on, the paths in calls are from the project's root.
    """

    project: Project


class ListFiles(Call[list[FileInfo]], name="list_files"):
    """A page of a folder's entries, by name."""

    path: str
    after: str


class RemoveFile(Call[None], name="remove_file"):
    """Remove a file or a folder. Without Capability.DURABLE_FILES, a Flush must follow."""

    path: str


class OpenFile(Call[int | None], name="open_file"):
    """Begin a download. Answers with the file's size, or None for a folder, which is not kept open."""

    handle: int
    path: str


class ReadFile(Call[bytes], name="read_file"):
    handle: int


class CreateFile(Call[None], name="create_file"):
    """Begin an upload, which is out of sight until PublishFile."""

    handle: int


class WriteFile(Call[None], name="write_file"):
    data: bytes
    handle: int


class PublishFile(Call[None], name="publish_file"):
    """Give an upload its name. Without Capability.DURABLE_FILES, a Flush must follow."""

    handle: int
    path: str


class CloseFile(Call[None], name="close_file"):
    handle: int


# Any path. A relative one is confined to the kernel's own files, as above. An absolute one means what it does
# to a cell. A call that changes something answers whether a Flush must follow.


class StatPath(Call[FileInfo], name="stat_path", needs=Capability.PATHS):
    path: str
    follow_links: bool


class MakeFolder(Call[bool], name="make_folder", needs=Capability.PATHS):
    """Make a folder and those on the way to it, unless they exist."""

    path: str


class MovePath(Call[bool], name="move_path", needs=Capability.PATHS):
    """Give `source` the name `target`, making folders on the way."""

    source: str
    target: str


class OpenPath(Call[int | None], name="open_path", needs=Capability.PATHS):
    """OpenFile, for a download that begins at `start_of(offset, size)`."""

    handle: int
    path: str
    offset: int


def start_of(offset: int, size: int) -> int:
    """Where an offset is within a file of that size. A negative one is from its end."""
    return min(offset, size) if offset >= 0 else max(size + offset, 0)


class ListPath(Call[list[FileInfo]], name="list_path", needs=Capability.PATHS):
    """ListFiles, for an absolute path. Only the last page has fewer than PAGE_OF_ENTRIES."""

    path: str
    after: str


class RemovePath(Call[bool], name="remove_path", needs=Capability.PATHS):
    """RemoveFile, for an absolute path."""

    path: str


class CreatePath(Call[None], name="create_path", needs=Capability.PATHS):
    """CreateFile, for an upload that PublishPath puts at this absolute path."""

    handle: int
    path: str


class PublishPath(Call[bool], name="publish_path", needs=Capability.PATHS):
    handle: int


# Python packages. Their names are normalised


class ListPackages(Call[dict[str, str]], name="list_packages", needs=Capability.PACKAGES):
    """The version of each that a new Python would find."""


class InstallPackages(Call[InUse], name="install_packages", needs=Capability.PACKAGES):
    """Install an upload: a tar of what `pip install --target` makes. All of it goes in, or none.

    None does if any package that it replaces is `preloaded`.
    """

    handle: int


class PipInstall(StreamRequest, name="pip_install", needs=Capability.PACKAGES):
    """The guest opens this one, for a cell's pip. The host writes a PipAnswer, and ends its side."""

    packages: list[str]


# Doors. Each stream carries one TCP connection; one that is closed before its END has been reset


class Listen(Call[dict[str, int]], name="listen", needs=Capability.DOORS):
    """Give each door a port on the guest's loopback, unless it has one, and answer with those ports."""

    doors: list[str]


class SetVariables(Call[None], name="set_variables", needs=Capability.DOORS):
    """Set variables in the kernel process, but for those that an earlier call has given the same value."""

    env: dict[str, str]


class UseDoor(StreamRequest, name="use_door", needs=Capability.DOORS):
    """The guest opens this one, for each connection to a door. A refusal has ECONNREFUSED and its cause."""

    door: str


class ConnectToPort(StreamRequest, name="connect_to_port", needs=Capability.DOORS):
    """Connect to a port on the guest's loopback. The agent writes CONNECTED first, or else closes."""

    port: int


# The user's processes, beside ipykernel


class StartProcess(Call[ProcessInfo], name="start_process", needs=Capability.PROCESSES):
    """Run `command` with bash. It is answered once bash is running.

    With `followed`, none of its output is dropped while the host is on its way to ReadOutput.
    """

    id: str
    command: str
    cwd: str
    env: dict[str, str]
    stdin: bool = True
    terminal: list[int] | None = None  # a PTY's columns and rows
    followed: bool = False
    timeout: float | None = None  # seconds of the guest's own, after which its group is killed


class ListProcesses(Call[list[ProcessInfo]], name="list_processes", needs=Capability.PROCESSES):
    """Those that are running, and the latest of those that have ended."""


class GetProcess(Call[ProcessInfo], name="get_process", needs=Capability.PROCESSES):
    id: str


class SignalProcess(Call[None], name="signal_process", needs=Capability.PROCESSES):
    """Signal a process's group."""

    id: str
    number: int


class ResizeTerminal(Call[None], name="resize_terminal", needs=Capability.PROCESSES):
    id: str
    columns: int
    rows: int


class RemoveProcess(Call[None], name="remove_process", needs=Capability.PROCESSES):
    """Forget a process and its output. If it is running, its group is killed."""

    id: str


class ReadOutput(StreamRequest, name="read_output", needs=Capability.PROCESSES):
    """The agent writes OUTPUT_RECORDs from `offset` on, or none for None, and then EXIT if it has ended.

    With `follow` it waits for that, and holds the process up rather than drop output that we have not had.
    """

    id: str
    offset: int | None
    follow: bool


class WriteInput(StreamRequest, name="write_input", needs=Capability.PROCESSES):
    """What we write goes to a process's stdin, after what earlier streams wrote.

    The agent ends its side once all of it has gone in. With `close`, the end of ours closes stdin.
    """

    id: str
    close: bool
