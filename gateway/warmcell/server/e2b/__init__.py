"""E2B's API, as one more door on KernelService. A sandbox is a kernel that has a lease.

E2B has three servers, whose paths do not collide: its control plane, and in each sandbox envd and the code
interpreter. Here the gateway answers for all three, and no guest runs a server.
"""

from warmcell.server.base import Handler
from warmcell.server.e2b import code, commands, control, filesystem, snapshots, transfers, watchers
from warmcell.server.e2b.sandboxes import open_sandboxes

__all__ = ["ROUTES", "open_sandboxes"]

ROUTES: dict[str, type[Handler]] = {
    "/sandboxes": control.OldSandboxes,
    "/v2/sandboxes": control.AllSandboxes,
    "/sandboxes/{id}": control.OneSandbox,
    "/sandboxes/{id}/connect": control.Connect,
    "/v2/sandboxes/{id}/connect": control.Connect,
    "/sandboxes/{id}/resume": control.Connect,
    "/sandboxes/{id}/pause": control.Pause,
    "/sandboxes/{id}/timeout": control.Timeout,
    "/sandboxes/{id}/paused-retention": control.Retention,
    "/sandboxes/{id}/network": control.Network,
    "/sandboxes/{id}/fork": control.Fork,
    "/sandboxes/{id}/metrics": control.Metrics,
    "/sandboxes/{id}/snapshots": snapshots.Take,
    "/snapshots": snapshots.Snapshots,
    "/templates/{path}": snapshots.Templates,
    "/v2/templates/{path}": snapshots.Builds,
    "/v3/templates/{path}": snapshots.Builds,
    "/volumes/{path}": control.NotOffered,
    "/secrets/{path}": control.NotOffered,
    "/health": control.Health,
    "/files": transfers.Files,
    "/filesystem.Filesystem/Stat": filesystem.Stat,
    "/filesystem.Filesystem/ListDir": filesystem.ListDir,
    "/filesystem.Filesystem/MakeDir": filesystem.MakeDir,
    "/filesystem.Filesystem/Move": filesystem.Move,
    "/filesystem.Filesystem/Remove": filesystem.Remove,
    "/filesystem.Filesystem/WatchDir": watchers.WatchDir,
    "/filesystem.Filesystem/CreateWatcher": watchers.CreateWatcher,
    "/filesystem.Filesystem/GetWatcherEvents": watchers.GetWatcherEvents,
    "/filesystem.Filesystem/RemoveWatcher": watchers.RemoveWatcher,
    "/process.Process/Start": commands.Start,
    "/process.Process/Connect": commands.Connect,
    "/process.Process/List": commands.List,
    "/process.Process/Update": commands.Update,
    "/process.Process/SendInput": commands.SendInput,
    "/process.Process/StreamInput": commands.StreamInput,
    "/process.Process/CloseStdin": commands.CloseStdin,
    "/process.Process/SendSignal": commands.SendSignal,
    "/execute": code.Execute,
    "/contexts": code.Contexts,
    "/contexts/{name}": code.OneContext,
    "/contexts/{name}/restart": code.Restart,
}
