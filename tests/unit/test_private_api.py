"""The check that an image's ipykernel has each private name that the guest uses."""

import importlib.metadata

import pytest
from ipykernel import iostream

from warmcell_guest.python import private_api


def test_the_locked_ipykernel_passes_and_a_renamed_hook_is_named(monkeypatch):
    private_api.check(stock=False)
    monkeypatch.delattr(iostream.OutStream, "_watch_pipe_fd")
    with pytest.raises(SystemExit, match=r"needs OutStream\._watch_pipe_fd.*stock_kernel = true"):
        private_api.check(stock=False)
    private_api.check(stock=True)


def test_an_untested_version_is_refused_unless_it_is_left_stock(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "7.5.0")
    with pytest.raises(SystemExit, match=r"ipykernel 7\.5\.0 is not one that warmcell was tested with"):
        private_api.check(stock=False)
    private_api.check(stock=True)
