"""The fake guest's ipykernel. It runs plain Python a statement at a time, so a cell can be snapshotted.

A cell imports nothing. It has `print`, `open`, `files` (bytes by name), `env`, `hostname`,
`fsync()`, `crash(code)`, `input()` as a statement, and `fake`, the backend. Set `deaf` to ignore
interrupts, and `spinning` to use the processor between cells.
"""

import ast
import collections
import functools

from warmcell.protocol.message import Message
from warmcell_guest.shared.wire import Lane


class Crash(BaseException):
    pass


class File:
    def __init__(self, files, name, mode="r"):
        self._files, self._name = files, name
        if mode == "w" or (mode == "a" and name not in files):
            files[name] = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    close = __enter__

    def read(self):
        return self._files[self._name].decode()

    def write(self, text):
        self._files[self._name] += text.encode()


class Python:
    def __init__(self, agent):
        self.names = {}
        self.session = ""
        self.pause = 0  # before its next step
        self._agent = agent
        self._count = 0
        self._request = None
        self._statements = collections.deque()
        self._wants_input = self._has_crashed = False

    def step(self):
        """Take one message or run one statement, and say whether there was any to take."""
        link, self.pause = self._agent.link, 0
        if self._has_crashed or not link.has_room(Lane.IOPUB):
            return False
        for lane in (Lane.CONTROL, Lane.STDIN, *([] if self._request else [Lane.SHELL])):
            if link.has_message(lane):
                self._take(Message.from_parts(lane, link.pop(lane)))
                return True
        if self._request and not self._wants_input:
            self._run_next()
            return True
        return False

    def interrupt(self):
        if self._request and not self.names.get("deaf"):
            self._finish(KeyboardInterrupt())

    def _take(self, message):
        if message.lane is Lane.STDIN:
            self._wants_input = False
        elif b"subshell_id" not in message.header:  # ipykernel drops a request for a subshell that it lacks
            self._publish(message, "status", execution_state="busy")
            content = message.read(dict)
            if message.type == "execute_request" and "code" in content:
                self._begin(message, content)
                return
            if message.type == "kernel_info_request":
                self._reply(message, status="ok")
            elif message.type == "comm_msg":
                self._send(message, Lane.IOPUB, "comm_msg", content, message.buffers)
            self._publish(message, "status", execution_state="idle")

    def _begin(self, request, content):
        self._request = request
        self._count += content.get("store_history", True)
        self._publish(request, "execute_input", execution_count=self._count)
        try:
            self._statements.extend(ast.parse(content["code"]).body)
        except SyntaxError as error:
            self._finish(error)

    def _run_next(self):
        try:
            if self._statements:
                self._run(self._statements.popleft())
            if not self._statements and not self._wants_input:
                self._finish(None)
        except Crash as crash:
            self._has_crashed = True
            self._agent.exit(*crash.args)
        except Exception as error:
            self._finish(error)

    def _run(self, statement):
        match statement:
            case ast.While(test=test, body=body):
                if self._evaluate(test):
                    self._statements.extendleft(reversed([*body, statement]))
                    self.pause = 0.005 if isinstance(body[0], ast.Pass) else 0
            case ast.For(target=target, iter=values, body=body):
                rounds = [f"{ast.unparse(target)} = {value!r}" for value in self._evaluate(values)]
                unrolled = [step for code in rounds for step in (*ast.parse(code).body, *body)]
                self._statements.extendleft(reversed(unrolled))
            case ast.Expr(ast.Call(ast.Name("input"))):
                self._wants_input = True
                self._send(self._request, Lane.STDIN, "input_request", {"prompt": ""})
            case ast.Expr(value):
                result = self._evaluate(value)
                if result is not None and not self._statements:
                    self._publish(self._request, "execute_result", data={"text/plain": repr(result)})
            case _:
                self._evaluate(statement, exec)

    def _evaluate(self, node, run=eval):
        agent = self._agent
        self.names["__builtins__"] = __builtins__ | {
            "print": self._print,
            "open": functools.partial(File, agent.files),
            "files": agent.files,
            "fsync": agent.on_flush,
            "crash": self._crash,
            "hostname": agent.hostname,
            "fake": agent.machine.backend,
        }
        try:
            return run(ast.unparse(node), self.names)
        finally:
            del self.names["__builtins__"]

    def _crash(self, code):
        raise Crash(code)

    def _print(self, *values, flush=False):
        self._publish(self._request, "stream", name="stdout", text=" ".join(map(str, values)) + "\n")

    def _finish(self, error):
        request, self._request, self._wants_input = self._request, None, False
        self._statements.clear()
        failure = {"ename": type(error).__name__, "evalue": str(error), "traceback": []} if error else {}
        if error:
            self._publish(request, "error", **failure)
        self._reply(request, status="error" if error else "ok", execution_count=self._count, **failure)
        self._publish(request, "status", execution_state="idle")

    def _publish(self, request, kind, **content):
        self._send(request, Lane.IOPUB, kind, content)

    def _reply(self, request, **content):
        self._send(request, request.lane, request.type.replace("_request", "_reply"), content)

    def _send(self, request, lane, kind, content, buffers=()):
        route = [kind.encode()] if lane is Lane.IOPUB else request.route
        message = Message.new(lane, kind, content, session=self.session, parent=request.header, route=route)
        message.buffers = list(buffers)
        self._agent.link.send(lane, message.to_parts())
