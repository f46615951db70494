"""What holds for all commands. The cases come from the command list, so a new one fails until it is in `LINES`."""

import contextlib
import fcntl
import json
import math
import os
import pty
import re
import signal
import struct
import sys
import termios
import threading
from pathlib import Path
from unittest import mock

import pyte
import pytest
import rich.console
import torch
from commands import command
from folders import ROOT
from ranks import Job

import shardkeep as sk
from shardkeep._cli import app, progress
from shardkeep._storage.posix import PosixDirectory

MANUAL = (ROOT / "docs/command.md").read_text()
ODD = ["[bold red]x[blink]", "a\x1b[2Jb", "line\nbreak\r", "\u202eturned", "\x9b31m", "lone\udc80", "größe 重み", "<b>"]
ODD_NAME = "[red]\x1b[2J\n\u202e\udcff"

#: A line that succeeds in the `home` fixture. PATH is what the command reads.
LINES = {
    "ls": ("PATH", "run"),
    "inspect": ("PATH", "run/step-00000001"),
    "verify": ("PATH", "run/step-00000001"),
    "diff": ("PATH run/step-00000001", "run/step-00000001"),
    "convert": ("PATH out --to shardkeep", "run/step-00000001"),
    "average": ("PATH run/step-00000001 --out out", "run/step-00000001"),
    "copy": ("PATH out", "run/step-00000001"),
    "gather": ("PATH out", "run/step-00000001"),
    "strip": ("PATH --drop model --dry-run", "run/step-00000001"),
    "rm": ("PATH --step 1 --dry-run", "run"),
    "gc": ("PATH", "run"),
    "doctor": ("PATH", "run"),
    "demo": ("", ""),
    "bench datasize": ("-np 2 -m PATH", "config.json"),
    "bench run": ("-np 2 -cf out -rd results --what-if -m PATH", "config.json"),
}
#: The escape sequences that redraw the bar: erase the line, go up one, and hide or show the cursor.
REDRAW = re.compile(r"\x1b\[(2K|1A|\?25[lh])")
MOVES_BYTES = ["verify", "diff", "convert", "average", "copy", "gather"]


def names(group, above=""):
    for name, each in group.commands.items():
        yield f"{above}{name}", hasattr(each, "commands")
        if hasattr(each, "commands"):
            yield from names(each, f"{above}{name} ")


ALL = [name for name, is_group in names(app.build()) if not is_group]
GROUPS = ["", *(name for name, is_group in names(app.build()) if is_group)]
QUICK = [name for name in ALL if name != "demo"]  # test_demo.py runs that one, with --json and with Ctrl-C
ON_STORAGE = [name for name in QUICK if not name.startswith("bench")]


def line(name, path=None):
    words, usual = LINES[name]
    return [*name.split(), *((path or usual) if word == "PATH" else word for word in words.split())]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = {key: torch.ones(3) for key in ODD} | {
        "model": {"layers.0.self_attention.linear_qkv.weight": torch.ones(3 << 20)}
    }
    sk.save(state, tmp_path / "run/step-00000001")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    Path("config.json").write_text(json.dumps(sizes | {"model_type": "llama", "vocab_size": 128}))
    return tmp_path


@pytest.fixture
def run(home, in_process):
    return in_process


def is_one_message(done):
    return done.stdout == "" and re.fullmatch(r"Error: .+\n", done.stderr) and done.stderr[:-1].isprintable()


def forked(args, connect, **environment):
    """Run the command in a process of its own, whose stdout and stderr are the descriptors that `connect` gives."""
    home = os.getcwd()

    def child(rank):
        from shardkeep._cli.main import main

        os.chdir(home)
        os.environ.update({"TERM": "xterm", "NO_COLOR": ""} | environment)
        out, err, collect = connect()
        os.dup2(out, 1)
        os.dup2(err, 2)
        encoding = environment.get("PYTHONIOENCODING", "utf-8")
        sys.stdout, sys.stderr = (open(number, "w", encoding=encoding, closefd=False) for number in (1, 2))  # noqa: SIM115
        sys.argv = ["shardkeep", *args]
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, collect()

    with Job(1, child, init=False) as job:
        (result,) = job.results()
    return result


def on_terminal(args, columns=80, **environment):
    """The exit status, all that was sent to the terminal, and the lines that it shows in the end."""

    def connect():
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        sent = bytearray()

        def drain():
            while not sent.endswith(b"\0"):
                sent.extend(os.read(ours, 4096))

        def collect():
            os.write(theirs, b"\0")
            reader.join()
            return bytes(sent[:-1])

        reader = threading.Thread(target=drain, daemon=True)
        reader.start()
        return theirs, theirs, collect

    status, sent = forked(args, connect, **environment)
    screen = pyte.Screen(columns, 200)
    pyte.ByteStream(screen).feed(sent)
    return status, sent.decode(), "\n".join(row.rstrip() for row in screen.display).rstrip()


@pytest.mark.parametrize("name", GROUPS + ALL)
def test_help_has_an_example_and_the_exit_status(in_process, name):
    done = in_process(*name.split(), "--help")
    assert done.returncode == 0 and in_process(*name.split(), "-h").stdout == done.stdout
    assert re.search(rf"Examples?:\n +shardkeep {name}", done.stdout)
    assert re.search(r"Exit status: 0 .*2 bad usage", " ".join(done.stdout.split()))
    assert name in GROUPS or ("--json" in done.stdout and f"`{name}" in MANUAL)


@pytest.mark.parametrize("name", GROUPS)
def test_a_bare_group_shows_its_help(in_process, name):
    done = in_process(*name.split())
    assert done.returncode == 2 and "Commands:" in done.stdout


@pytest.mark.parametrize("name", GROUPS + ALL)
def test_bad_usage_is_one_message(in_process, name):
    done = in_process(*name.split(), f"--{ODD_NAME}")
    assert done.returncode == 2 and is_one_message(done) and f"{name} --help'" in done.stderr


@pytest.mark.parametrize("args", [["copy"], ["copy", "ckpt"], ["gather", "ckpt"]], ids=" ".join)
def test_one_path_too_few_asks_for_both(in_process, args):
    done = in_process(*args)
    assert done.returncode == 2 and "give SRC and DST." in done.stderr


@pytest.mark.parametrize("name", QUICK)
def test_json_is_one_object_whose_fields_are_in_the_manual(run, name):
    done = run(*line(name), "--json")
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.returncode, done.stderr, done.stdout.count("\n")) == (0, "", 1) and done.stdout.isascii()
    assert report.get("ok", True)
    if name in ON_STORAGE:
        (row,) = [row for row in MANUAL.partition("## JSON")[2].splitlines() if f"`{name}`" in row[:20]]
        assert [field for field in report if f"`{field}`" not in row] == []


@pytest.mark.parametrize("name", QUICK)
def test_a_bad_path_is_one_message(run, name):
    os.symlink("loop", "loop")
    os.symlink("nowhere", "dangling")
    Path("text").write_text("no checkpoint")
    absent = [] if name == "doctor" else ["missing", ODD_NAME]  # a place to save to need not exist yet
    for path in (*absent, "loop", "dangling", "text", "text/below", "x" * 300):
        done = run(*line(name, path), "--json")
        assert done.returncode == 2 and is_one_message(done), done
        assert path[:5] in done.stderr and not re.search(r"\wError", done.stderr)


@pytest.mark.parametrize("name", QUICK)
def test_an_unreadable_path_is_one_message(run, name):
    assert run(*line(name)).returncode == 0  # so that all is imported
    path, user = Path(LINES[name][1]), os.geteuid()
    path.chmod(0)
    os.seteuid(user or 65534)  # root may read anything
    try:
        done = run(*("new" if word == "out" else word for word in line(name)))
    finally:
        os.seteuid(user)
        path.chmod(0o700)
    assert done.returncode == 2 and is_one_message(done) and "ermission" in done.stderr, done


@pytest.mark.parametrize("name", [*ON_STORAGE, "bench run"])
def test_a_missing_extra_is_named(run, monkeypatch, name):
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(variable, "dummy")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    for module in ("obstore", "obstore.store"):
        monkeypatch.setitem(sys.modules, module, None)
    url = "s3://no-extra/ckpt"
    done = run(*(line(name, url) if name in ON_STORAGE else f"{name} -m llama3-8b -rd results -cf {url}".split()))
    assert done.returncode == 2 and "shardkeep[cloud]" in done.stderr.splitlines()[-1], done


@pytest.mark.parametrize("name", QUICK)
def test_ctrl_c_ends_work_that_is_stuck(run, monkeypatch, name):
    first, ended = threading.Lock(), threading.Event()

    def stuck(*args):
        if first.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        ended.wait(5)
        raise OSError("A thread that went on from here would send its next signal into a later test.")

    monkeypatch.setattr(PosixDirectory, "names", stuck)
    monkeypatch.setattr("shardkeep._cli.bench_settings.read_model", stuck)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    try:
        done = run(*line(name))
    finally:
        ended.set()
        signal.signal(signal.SIGINT, before)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")


@pytest.mark.parametrize("args", [["--help"], ["--version"], ["inspect", "missing"], *map(line, ALL)], ids=" ".join)
def test_a_closed_pipe_ends_it_quietly(home, args):
    def connect():
        reader, writer = os.pipe()
        os.close(reader)
        errors = os.open("errors", os.O_WRONLY | os.O_CREAT)
        return writer, writer if "missing" in args else errors, Path("errors").read_text

    assert forked(args, connect) == (2 if "missing" in args else 141, "")


def test_a_full_disk_for_the_output_is_one_message(home):
    def connect():
        return os.open("/dev/full", os.O_WRONLY), os.open("errors", os.O_WRONLY | os.O_CREAT), Path("errors").read_text

    status, errors = forked(line("inspect"), connect)
    assert status == 2 and re.fullmatch("Error: .*No space left.*\n", errors)


@pytest.mark.parametrize("name", QUICK)
def test_a_narrow_ascii_terminal_without_colour_loses_nothing(run, name):
    def words(text):
        text = re.sub(r"[+`]-- |[\s|+`│├└]", "", text)
        return re.sub(r"in[\d.]+s|[\d.,]+([KMG]?i?B/s|MiBwere)", "", text).encode("ascii", "backslashreplace")

    status, sent, screen = on_terminal(line(name), 40, NO_COLOR="1", PYTHONIOENCODING="ascii", COLUMNS="200")
    assert status == 0 and sent.isascii() and "\x1b" not in REDRAW.sub("", sent)
    with contextlib.suppress(FileNotFoundError):
        os.rename("out", "earlier")
    assert words(screen) == words(run(*line(name)).stdout)


@pytest.mark.parametrize("columns", [60, 80])
def test_the_tree_breaks_its_rows_before_the_terminal_does(home, columns):
    _, sent, _ = on_terminal(line("inspect"), columns, NO_COLOR="1")
    tree = sent.partition("\r\n\r\n")[2].splitlines()
    assert max(map(len, tree)) <= columns and "float32 [3145728]" in sent


@pytest.mark.parametrize("name", MOVES_BYTES)
def test_a_terminal_gets_a_bar_that_is_erased(home, name):
    status, sent, screen = on_terminal(line(name), 100)
    size = "24.0" if name == "diff" else "12.0"
    assert status == 0 and re.search(rf"100%  \w+ing  {size} MiB of {size} MiB  [\d.]+ .?i?B/s .*━{{12}}", sent)
    assert "\x1b[1;32m" in sent and re.match("OK|Same", screen) and "%" not in screen


def test_a_dumb_terminal_gets_no_escapes(home):
    assert "\x1b" not in on_terminal(line("verify"), TERM="dumb")[1]


@pytest.mark.parametrize("args", [*map(line, MOVES_BYTES), ["verify", "saved.pt", "--finite"]], ids=" ".join)
def test_the_meter_rises_within_a_file(run, monkeypatch, args):
    torch.save({"w": torch.ones(3 << 20)}, "saved.pt")
    told, count = [], progress.Bar.count

    def noting(bar, *args, **options):
        count(bar, *args, **options)
        told.extend([bar.done / bar.total] if bar.total else [])

    monkeypatch.setattr(progress.Bar, "count", noting)
    assert run(*args).returncode == 0
    assert told == sorted(told) and (told[0], told[-1]) == (0, 1) and any(0.2 < share < 0.8 for share in told)


def test_the_bar_fits_any_width(monkeypatch):
    def shown(width):
        lines = rich.console.Console(width=width).render_lines(meter, pad=False)
        return "\n".join("".join(segment.text for segment in line) for line in lines)

    monkeypatch.setattr(progress, "time", clock := mock.Mock(monotonic=lambda: 0))
    meter = progress.Bar("Verifying")
    assert shown(80) == ""
    clock.monotonic = lambda: 1
    assert shown(80) == "Verifying... 0:00:01"
    meter.count(3 << 40, limit=4 << 40, total=4 << 40)
    assert all(len(shown(width)) <= width for width in range(1, 120)) and "75%" in shown(10)


def test_a_warning_appears_whole_above_the_bar(home):
    missing = "[red]" + "long-" * 20
    _, sent, screen = on_terminal([*line("verify"), missing], 60)
    assert f"{missing}." in sent and re.match("Warning: There is nothing at", screen) and "%" not in screen


@pytest.mark.parametrize("count", [3, 300])
def test_a_narrow_terminal_gets_each_key_in_one_piece(home, count):
    keys = [f"{'long_' * 10}{number}" for number in range(count)]
    sk.save({key: torch.ones(1) for key in keys}, "a")
    sent = on_terminal(["inspect", "a", "--all"], 40)[1]
    assert set(keys) <= set(sent.split())


def test_force_color_puts_no_escapes_in_a_pipe(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    done = run(*line("inspect"))
    assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize("name", QUICK)
def test_odd_paths_and_keys_stay_text(run, name):
    os.mkdir(ODD_NAME)
    os.symlink(os.path.abspath(LINES[name][1]), path := f"{ODD_NAME}/{LINES[name][1].rpartition('/')[2]}")
    for number, flags in enumerate([[], ["--json"]]):
        target = f"{ODD_NAME}/{number}" if name in ON_STORAGE else ODD_NAME[:-1].replace("\n", "")
        done = run(*(target if word == "out" else word for word in line(name, path)), *flags)
        assert done.returncode == 0 and (done.stdout + done.stderr).replace("\n", "").isprintable(), done


@pytest.mark.parametrize(
    "args", ["inspect a", "inspect a --all", "inspect a --layouts --all", "verify a --finite", "diff a b"]
)
def test_odd_keys_are_spelled_out_on_a_terminal(home, args):
    sk.save({key: torch.tensor([math.nan]) for key in ODD}, "a")
    sk.save({key: torch.ones(1) for key in ODD}, "b")
    screen = on_terminal(args.split(), 120)[2]
    for spelled in ("[bold red]x[blink]", r"a\x1b[2Jb", r"line\nbreak\r", r"\u202eturned", r"\x9b31m", "lone%ED%B2%80"):
        assert spelled in screen


def test_a_benchmark_refuses_a_folder_that_is_not_utf_8(run):
    done = run(*line("bench run"), "-cf", ODD_NAME)
    assert done.returncode == 2 and is_one_message(done) and "Change --checkpoint-folder" in done.stderr


def test_a_locale_that_is_not_utf_8(home):
    done = command(*line("inspect"), LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    assert done.returncode == 0 and r"gr\xf6\xdfe \u91cd\u307f" in done.stdout
    assert len({row.index("float32") for row in done.stdout.splitlines() if "float32" in row}) == 1
