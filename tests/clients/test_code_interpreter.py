"""The stock code interpreter package, on real Python, Bash, JavaScript and TypeScript kernels."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import code_interpreter
import httpx
import pytest
from code_interpreter import CodeInterpreter, CodeInterpreterSync
from opensandbox import Sandbox, SandboxSync
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.execd_sync import ExecutionHandlersSync

from harness.jupyter import LENT, TOKEN, jupyter_options
from harness.lab.node import Node
from harness.sandboxes import Sandboxes
from harness.sdk_driver import Driver, every_flavour, every_route, exported_clients
from harness.wait import eventually


@pytest.fixture(scope="module")
def sandbox(world):
    node = Node(world)
    node.configure({"storage": {"allowed_host_paths": LENT}})
    node.start()
    try:
        with node.namespace.entered(), Sandboxes(node) as sandboxes:
            yield sandboxes.create(**jupyter_options())
    finally:
        node.close()


@pytest.fixture(scope="module")
def codes(sandbox):
    # With no health check, the first request comes while Jupyter is still starting.
    with CodeInterpreterSync.create(sandbox.sdk, skip_health_check=True) as interpreter:
        yield interpreter.codes


@pytest.fixture(scope="module")
def execd(sandbox):
    endpoint = sandbox.sdk.get_endpoint(44772)
    url = f"http://{endpoint.endpoint}"
    with httpx.Client(base_url=url, headers=endpoint.headers, timeout=60) as client:
        yield client


def stdout(execution):
    return "".join(message.text for message in execution.logs.stdout)


def value(execution):
    assert execution.error is None, execution.error
    return execution.result[-1].text


def once_it_prints(act):
    """Handlers that call `act` with the execution's id at its first output."""
    ids = []
    return ExecutionHandlersSync(
        on_init=lambda init: ids.append(init.id), on_stdout=lambda _: ids and act(ids.pop())
    )


def test_python_gives_output_a_result_and_a_count(codes):
    code = "import sys; print('a\\u2028b\\n'); print('oops', file=sys.stderr); n = 6; n * 7"
    first = codes.run(code)
    assert (stdout(first), first.logs.stderr[0].text) == ("a\u2028b\n\n", "oops\n")
    assert value(first) == "42"
    assert first.complete
    second = codes.run("n + 1", language="python")
    assert (value(second), second.execution_count) == ("7", first.execution_count + 1)


def test_the_packages_health_check_passes(sandbox):
    with CodeInterpreterSync.create(sandbox.sdk) as interpreter:
        assert interpreter.is_healthy()


def test_an_error_has_its_name_and_traceback_and_spares_the_context(codes):
    failed = codes.run("kept = 1\n1 / 0")
    assert (failed.error.name, failed.error.value) == ("ZeroDivisionError", "division by zero")
    assert "ZeroDivisionError" in failed.error.traceback[-1]
    assert codes.run("input()").error.name == "StdinNotImplementedError"
    assert value(codes.run("kept")) == "1"


def test_rich_output_keeps_every_type(execd):
    code = (
        "from IPython.display import HTML, display\n"
        "display({'image/png': 'QUJD' * 500_000}, raw=True)\n"
        "HTML('<b>bold</b>')"
    )
    reply = execd.post("/code", json={"code": code, "context": {"language": "python"}})
    events = [json.loads(frame) for frame in reply.text.split("\n\n") if frame]
    image, html = (event["results"] for event in events if event["type"] == "result")
    assert image == {"image/png": "QUJD" * 500_000}
    assert html["text/html"] == "<b>bold</b>"
    assert html["text"] == html["text/plain"]


def test_contexts_are_separate_and_deleting_one_ends_its_kernel(codes, sandbox):
    codes.run("owner = 'default'")
    context = codes.create_context("python")
    assert codes.run("owner", context=context).error.name == "NameError"
    assert codes.get_context(context.id) == context
    assert context in codes.list_contexts("python")
    assert context not in codes.list_contexts("bash")

    pid = value(codes.run("import os; os.getpid()", context=context))
    handlers = once_it_prints(codes.delete_context)
    cut_short = codes.run("print(flush=True)\nwhile True: pass", context=context, handlers=handlers)
    assert cut_short.error.name == "ContextDeleted"
    eventually(lambda: sandbox.run(f"kill -0 {pid}")[0] != 0)
    with pytest.raises(SandboxApiException, match="no context has the id"):
        codes.run("1", context=context)


def test_an_interrupt_stops_the_code_and_keeps_the_state(codes):
    code = "import time; before = 1; print(flush=True); time.sleep(600)"
    assert (
        codes.run(code, handlers=once_it_prints(codes.interrupt)).error.name == "KeyboardInterrupt"
    )
    at_once = ExecutionHandlersSync(on_init=lambda init: codes.interrupt(init.id))
    assert "Interrupt" in codes.run("time.sleep(600)", handlers=at_once).error.name
    assert value(codes.run("before")) == "1"


def test_a_client_that_leaves_interrupts_its_code(codes, execd):
    code = "import time; left = 1; print(flush=True); time.sleep(600)"
    with execd.stream("POST", "/code", json={"code": code, "context": {"language": "python"}}) as r:
        next(line for line in r.iter_lines() if '"stdout"' in line)
    assert value(codes.run("left")) == "1"


def test_cells_that_come_together_each_get_their_own_output(codes):
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda n: stdout(codes.run(f"print({n})")), range(12))
    assert list(outputs) == [f"{n}\n" for n in range(12)]


def test_a_kernel_that_dies_is_reported_and_comes_back_empty(codes):
    assert codes.run("import os; gone = 1; os._exit(1)").error.name == "KernelDied"
    assert value(codes.run("'gone' in dir()")) == "False"


def test_bash(codes):
    codes.run("greeting=hello; cd /usr", language="bash")
    assert stdout(codes.run("echo $greeting $PWD", language="bash")) == "hello /usr\n"
    assert codes.run("(exit 3)", language="bash").error.value == "3"
    handlers = once_it_prints(codes.interrupt)
    stopped = codes.run("sh -c 'echo go; exec sleep 600'", language="bash", handlers=handlers)
    assert stopped.error.name == "Interrupted"

    codes.delete_contexts("bash")
    assert codes.list_contexts("bash") == []
    assert codes.list_contexts("python")


@pytest.mark.parametrize(("language", "typed"), [("javascript", ""), ("typescript", ": number")])
def test_javascript_and_typescript(codes, sandbox, language, typed):
    context = codes.create_context(language)
    first = codes.run(f"const n{typed} = 21; console.log(`${{2 * n}}`)", context=context)
    assert (stdout(first), first.execution_count) == ("42\n", 1)
    failed = codes.run("throw new RangeError('far')", context=context)
    assert failed.error
    assert "RangeError: far" in failed.logs.stderr[0].text
    assert stdout(codes.run("console.log(`${n}`)", context=context)) == "21\n"

    # This kernel never says that it has started on the code, and this code prints nothing.
    def interrupt_once_running(init):
        eventually(lambda: sandbox.run("rm running")[0] == 0)
        codes.interrupt(init.id)

    silent = "require('fs').writeFileSync('running', ''); await new Promise(() => {})"
    handlers = ExecutionHandlersSync(on_init=interrupt_once_running)
    assert codes.run(silent, context=context, handlers=handlers).error
    codes.delete_context(context.id)


def test_an_unknown_language_or_a_wrong_token_is_named(codes, sandbox):
    with pytest.raises(SandboxApiException, match="only for: bash, javascript, python, typescript"):
        codes.create_context("cobol")
    sandbox.sdk.commands.set_env("JUPYTER_TOKEN", "wrong")
    try:
        with pytest.raises(SandboxApiException, match="refused JUPYTER_TOKEN"):
            codes.create_context("python")
    finally:
        sandbox.sdk.commands.set_env("JUPYTER_TOKEN", TOKEN)


@every_route
@every_flavour
def test_every_public_member_works(sandbox, is_async, proxied):
    flavours = (CodeInterpreterSync, CodeInterpreter)
    assert exported_clients(code_interpreter) == set(flavours)
    with Driver(sandbox.node, is_async, proxied) as driver:
        connected = driver.pick(SandboxSync, Sandbox).connect(sandbox.id, driver.config())
        interpreter = driver.pick(*flavours).create(connected)
        interpreter.check_ready(timedelta(seconds=30), timedelta(milliseconds=50))
        codes = interpreter.codes
        assert interpreter.is_healthy() and interpreter.ping() and codes.ping()
        assert interpreter.id == interpreter.sandbox.id == sandbox.id
        assert interpreter.metrics.get_metrics(sandbox.id).memory_used_in_mib > 0

        context = codes.create_context("python")
        assert codes.get_context(context.id) == context
        interpreter.commands.run("rm -f /tmp/busy")
        interpreter.files.write_file("/tmp/n", "2")
        codes.run("n = int(open('/tmp/n').read())", context=context)
        assert value(codes.run("n ** 10", context=context)) == "1024"
        with ThreadPoolExecutor() as pool:
            wait = "import time; open('/tmp/busy', 'w'); time.sleep(60)"
            waiting = pool.submit(codes.run, wait, context=context)
            eventually(lambda: sandbox.run("test -e /tmp/busy")[0] == 0)
            codes.interrupt(context.id)
        assert waiting.result().error.name == "KeyboardInterrupt"
        codes.delete_context(context.id)
        assert context not in codes.list_contexts("python")
        codes.delete_contexts("python")
        assert codes.list_contexts("python") == []

        for client in [codes, interpreter]:
            (client.aclose if is_async else client.close)()
        connected.close()
        assert driver.unused("code_interpreter") == []
