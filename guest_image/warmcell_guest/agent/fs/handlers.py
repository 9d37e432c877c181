"""Serves the calls about /workspace. `shared.calls` says what each must do."""

import contextlib

from warmcell_guest.agent.dispatch import serves
from warmcell_guest.agent.fs.files import FileAccess
from warmcell_guest.agent.fs.workspace import Workspace
from warmcell_guest.agent.platforms import Platform
from warmcell_guest.agent.workload import Workload
from warmcell_guest.shared import calls


class FileHandlers:
    def __init__(
        self, platform: Platform, workspace: Workspace, files: FileAccess, workload: Workload
    ) -> None:
        self._workload = workload
        self._platform = platform
        self._workspace = workspace
        self._files = files

    @serves(calls.ChangedFiles)
    def changed_files(self, *, since: str = "cell") -> list[calls.ChangedFile]:
        self._workspace.find_changes()
        self._platform.keep_files()
        return self._workspace.changes[since].take()

    @serves(calls.TrackChanges)
    def track_changes(self, *, since: str) -> None:
        self._workspace.track(since)

    @serves(calls.UntrackChanges)
    def untrack_changes(self, *, since: str) -> None:
        self._workspace.untrack(since)

    @serves(calls.Refresh)
    def refresh(self, *, superseded: list[str], touched: list[str]) -> None:
        for action, paths in ((self._files.remove, superseded), (self._files.touch, touched)):
            for path in paths:
                with contextlib.suppress(OSError):
                    action(path)
        self._workspace.invalidate()
        self._workspace.share.ask_again()

    @serves(calls.ListFiles)
    def list_files(self, *, path: str, after: str) -> list[calls.FileInfo]:
        return self._files.entries(path, after)

    @serves(calls.RemoveFile)
    def remove_file(self, *, path: str) -> None:
        try:
            self._files.remove(path)
        finally:
            self._workspace.invalidate()
        self._platform.commit()

    @serves(calls.OpenFile)
    def open_file(self, *, handle: int, path: str) -> int | None:
        return self._files.open(handle, path)

    @serves(calls.ReadFile)
    def read_file(self, *, handle: int) -> bytes:
        return self._files.read(handle)

    @serves(calls.CreateFile)
    def create_file(self, *, handle: int) -> None:
        self._files.create(handle)

    @serves(calls.WriteFile)
    def write_file(self, *, data: bytes, handle: int) -> None:
        self._files.write(handle, data)

    @serves(calls.PublishFile)
    def publish_file(self, *, handle: int, path: str) -> None:
        try:
            self._files.publish(handle, path)
        finally:
            self._workspace.invalidate()

    @serves(calls.CloseFile)
    def close_file(self, *, handle: int) -> None:
        self._files.close(handle)
