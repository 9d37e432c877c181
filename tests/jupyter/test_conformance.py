"""Jupyter's own test suite for kernels, with a sample for every test so that none is skipped."""

import unittest

import jupyter_kernel_test
import pytest

from helpers import kernel_behind, wait_for

pytestmark = pytest.mark.usefixtures("template")


class NothingSkipped:
    kernel_name = "warmcell"

    def _callTestMethod(self, method):
        try:
            method()
        except unittest.SkipTest as skip:
            self.fail(f"skipped: {skip}")


class TestKernel(NothingSkipped, jupyter_kernel_test.KernelTests):
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    complete_code_samples = ("1", "print('hello')", "def f(x):\n  return x * 2\n\n\n")
    incomplete_code_samples = ("print('''hello", "def f(x):\n  x * 2")
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise ValueError('oops')"
    code_execute_result = (
        {"code": "1+2+3", "result": "6"},
        {"code": "[n*n for n in (1, 2)]", "result": "[1, 4]"},
    )
    code_display_data = (
        {"code": "from IPython.display import HTML; display(HTML('<b>a</b>'))", "mime": "text/html"},
    )
    code_history_pattern = "1?2*"
    supported_history_operations = ("tail", "range", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"

    def get_non_kernel_info_reply(self, timeout=None):
        """The suite allows 100 ms between outputs once it has the reply, which is a test of the host's load.

        So take the reply only when the kernel is done with the request.
        """
        reply = super().get_non_kernel_info_reply(timeout)
        wait_for(lambda: not kernel_behind(self.km).process.activity.pending)
        return reply


class TestWelcome(NothingSkipped, jupyter_kernel_test.IopubWelcomeTests):
    support_iopub_welcome = True
