"""Environment variables and files that forward reads are followed, or the model is refused."""

import glob
import importlib
import io
import json
import linecache
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy
import pytest
import torch
from test_python_state import Scaled, check, rows
from training import loss_of, state_of, step

import gradckpt

NAME = "MADE_UP_SCALE"


@pytest.fixture(autouse=True)
def _own_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(NAME, "1")  # so that it is put back
    monkeypatch.delenv(NAME)


def scaled_by(get):
    return lambda: Scaled(lambda model, x: x * float(get()))


def set_variable(value):
    os.environ.update({NAME: str(value)}) if value else os.environ.pop(NAME, None)


def set_file(value):
    Path("scale").write_text(str(value)) if value else Path("scale").unlink(missing_ok=True)


def read_file():
    try:
        with open("scale") as file:
            return sum(map(float, file))
    except FileNotFoundError:
        return 0.5


def write_file(value):
    Path("scale").write_text(str(value))


def write_large_file(value):
    Path("scale").write_text(" " * 2**20 + str(value))


READS = {
    "environ.get": (lambda: os.environ.get(NAME, 0.5), set_variable),
    "getenv": (lambda: os.getenv(NAME) or 0.5, set_variable),
    "in environ": (lambda: 1 + (NAME in os.environ), set_variable),
    "environ.items": (lambda: sum(float(value) for name, value in os.environ.items() if name == NAME), set_variable),
    "expandvars": (lambda: len(os.path.expandvars(f"${NAME}")), set_variable),
    "open": (read_file, set_file),
    "large file": (read_file, write_large_file),
    "pathlib": (lambda: json.loads(Path("scale").read_bytes()), write_file),
    "numpy.loadtxt": (lambda: numpy.loadtxt("scale"), write_file),
    "numpy.fromfile": (lambda: numpy.fromfile("scale")[0], lambda value: numpy.float64(value).tofile("scale")),
    "torch.load": (lambda: torch.load("scale"), lambda value: torch.save(value, "scale")),
    "os.path.exists": (lambda: 1 + os.path.exists("scale"), set_file),
    "Path.is_file": (lambda: 1 + Path("scale").is_file(), set_file),
    "Path.stat": (lambda: Path("scale").stat().st_size, lambda value: write_file("x" * value)),
    "listdir": (lambda: 1 + len(os.listdir()), set_file),
    "glob": (lambda: 1 + len(glob.glob("s*")), set_file),
}


@pytest.mark.parametrize("read", READS)
def test_a_value_from_outside_is_followed_and_costs_a_trace_only_when_it_changes(read, traces):
    get, put = READS[read]

    def loop(model):
        for value in (2, 3, 0):
            put(value)
            yield step(model, rows())
            count = len(traces)
            yield step(model, rows())
            assert len(traces) == count

    def build():
        put(2)
        return scaled_by(get)()

    check(build, loop)


def test_the_first_file_that_a_process_reads_is_followed():
    program = """if True:
        import pathlib, torch, gradckpt
        class Model(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x) * float(path.read_text())
        path, model, x = pathlib.Path("scale"), Model(2, 2), torch.ones(1, 2)
        path.write_text("2")
        fast = gradckpt.compile(model, (x,))
        path.write_text("3")
        assert torch.equal(fast(x), model(x))
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("read", ["getenv", "open"])
def test_a_value_that_backward_reads_is_followed_or_refused(read):
    get, put = READS[read]

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * float(get()))

    def loop(model, late=False):
        for value in (2, 3):
            put(2 if late else value)
            loss = loss_of(model(rows()))
            put(value)
            loss.backward()
            yield state_of(model)

    def build():
        return Scaled(lambda model, x: Scale.apply(x))

    check(build, loop)
    with pytest.raises(gradckpt.GradckptError, match="between forward and backward"):
        check(build, lambda model: loop(model, late=True))


def test_a_variable_that_forward_sets_is_set_on_each_call():
    def loop(model):
        for _ in range(2):
            assert os.environ.pop(NAME, None) is None
            yield step(model, rows())
            assert os.environ.pop(NAME) == "2"

    check(scaled_by(lambda: os.environ.setdefault(NAME, "2")), loop)


def count_in_a_variable(file):
    set_variable(int(os.environ[NAME]) + 1)


def count_in_a_file(file):
    write_file(read_file() + 1)


def count_the_lines_appended(file):
    with open("scale", "a+") as lines:
        print(file=lines, flush=True)
        lines.seek(0)
        return sum(1 for _ in lines)


def from_a_device(file):
    with open(os.devnull) as device:
        device.read()


REFUSED = {
    f"changes the Python value `\\${NAME}`": count_in_a_variable,
    "reads scale and changes it": count_in_a_file,
    "reads scale and changes it,": count_the_lines_appended,
    "a pipe or a device": from_a_device,
    r"already open \(scale\)": lambda file: file.readline(),
    "calls os.stat": lambda file: os.stat("scale"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_again_is_refused(cause):
    set_variable(1), set_file(1)
    with open("scale") as file, pytest.raises(gradckpt.GradckptError, match=f"(?s){cause}.*test_outside_state.*hint"):
        gradckpt.compile(Scaled(lambda model, x: (REFUSED[cause](file), x)[1]), (rows(),))
    assert os.environ[NAME] == "1"


def append_to_a_log():
    with open("log", "a+") as log:
        print("forward", file=log)


@pytest.mark.parametrize(
    "report",
    [
        append_to_a_log,
        lambda: Path().resolve(),
        pytest.param(
            lambda: Path("/proc/self/io").read_text(),
            marks=pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux"),
        ),
    ],
    ids=["a+", "resolve", "proc"],
)
def test_reporting_from_forward_costs_no_trace(report, traces):
    fast = gradckpt.compile(Scaled(lambda model, x: (report(), x)[1]), (rows(),))
    append_to_a_log()
    step(fast, rows())
    assert not traces


def test_a_tuple_may_hold_an_unused_weight_without_data():
    def build():
        model = Scaled(lambda model, x: x * model.pair[0])
        model.pair = (torch.tensor(2.0), torch.nn.Parameter(torch.empty(2, device="meta")))
        return model

    check(build, lambda model: [step(model, rows())])


def test_imports_logs_and_scratch_files_are_neither_refused_nor_guarded(tmp_path, monkeypatch, traces):
    monkeypatch.syspath_prepend(tmp_path)
    Path("made_up_module.py").write_text(f"import os\nos.stat('.'), os.getenv('{NAME}'), open('scale').close()")
    logger = logging.Logger("made up")
    logger.addHandler(handler := logging.FileHandler("log", "a+", delay=True))

    def middle(model, x):
        importlib.import_module("made_up_module")
        logger.warning("forward", stack_info=True)
        warnings.formatwarning("forward", UserWarning, "scale", 1)
        linecache.checkcache("scale")
        with open("notes", "a") as notes, tempfile.TemporaryFile() as scratch:
            print("forward", file=notes)
            scratch.seek(0), scratch.read()
        Path("own").write_text("2")
        return x * float(io.StringIO(Path("own").read_text()).read())

    set_file(1)
    batch = rows(37)  # a size that has not been measured, since measuring reads files too
    fast = gradckpt.compile(Scaled(middle), (batch,))
    for value in (2, 3):
        set_file(value), set_variable(value), logger.warning("loop")
        step(fast, batch)
    handler.close()
    del sys.modules["made_up_module"]
    assert not traces
