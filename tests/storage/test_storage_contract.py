"""What the engine relies on from every storage back end."""

import contextlib
import errno
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from object_store import s3, seaweed  # noqa: F401

from shardkeep import CheckpointError, DamageError
from shardkeep._storage import buffers
from shardkeep._storage.base import ALIGN, align_up
from shardkeep._storage.paths import directory_at

MIB = 1 << 20


@pytest.fixture(params=["posix", "s3"])
def place(request, tmp_path):
    """A directory, and a way to read its files that does not go through it."""
    if request.param == "posix":
        directory, get = directory_at(tmp_path / "d"), lambda name: (tmp_path / "d" / name).read_bytes()
    else:
        store = request.getfixturevalue("s3")
        directory, get = directory_at(store.url("d")), lambda name: store.get(f"d/{name}")
    return directory, get


def write(directory, name, data, piece=MIB):
    """From four threads, with each pair of neighbouring pieces swapped, through buffers that are then spoiled."""

    def one(offset):
        part = data[offset : offset + piece]
        buffer = buffers.allocate(len(part))
        buffer[: len(part)] = part
        writer.write(offset, buffer[: align_up(len(part))])
        buffer[:] = bytes(len(buffer))

    directory.make(name.rpartition("/")[0])
    with contextlib.closing(directory.create(name, len(data))) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(one, sorted(range(0, len(data), piece), key=lambda offset: offset // piece ^ 1)))
        writer.finish()


def test_an_absent_directory_is_empty(place):
    directory, _ = place
    assert (directory.names(), directory.kind(), directory.is_folder("a")) == ([], "absent", False)
    assert (directory.size("a"), directory.read("a", 9), directory.modified("a")) == (None, None, 0)
    assert (directory.usage("a"), directory.sizes(["a", "b/c"])) == ((0, 0), {})
    directory.remove("a")
    directory.remove_file("a")
    assert directory.child("a").parent().location == directory.location


@pytest.mark.parametrize("size", [0, 1, ALIGN, MIB + 5, 16 * MIB + 1])
def test_a_file_has_the_bytes_that_were_written(place, size):
    directory, get = place
    data = random.Random(size).randbytes(size)
    write(directory, "a/f", data)
    assert get("a/f") == data and directory.size("a/f") == size
    buffer = buffers.allocate(2 * ALIGN)
    with contextlib.closing(directory.open("a/f", size)) as reader:
        for offset in {0, size // 2 // ALIGN * ALIGN, size // ALIGN * ALIGN, align_up(size)}:
            count = reader.read_into(offset, buffer)
            assert buffer[:count] == data[offset : offset + len(buffer)]


@pytest.mark.parametrize(
    ("name", "size", "offset", "fault"),
    [("g", 5, 0, "missing"), ("f", 6, 0, "cut short"), ("f", 9000, 8192, "cut short"), ("f", 4, 0, "too long")],
)
def test_a_file_of_the_wrong_size_is_damage(place, name, size, offset, fault):
    directory, _ = place
    write(directory, "f", b"12345")
    with pytest.raises(DamageError, match=fault):
        directory.open(name, size).read_into(offset, buffers.allocate(ALIGN))
    with pytest.raises(DamageError, match="limit"):
        directory.read("f", 4)


def test_listing_and_removing_keep_to_their_folder(place):
    directory, get = place
    odd = "a/b/é 100%25 #[x]+&~*.txt"
    for name in ["a/1", odd, "ab/2", "a.txt"]:
        write(directory, name, b"123")
    assert get(odd) == b"123"
    assert (directory.names(), directory.names("a"), directory.names("a.txt")) == (["a", "a.txt", "ab"], ["1", "b"], [])
    assert directory.child("a").names("b") == [odd[4:]]
    assert directory.sizes([odd, "a/9", "a.txt"]) == {odd: 3, "a.txt": 3}
    assert [directory.child(name).kind() for name in ("a", "a.txt", "b")] == ["folder", "file", "absent"]
    assert (directory.is_folder("a"), directory.is_folder("a.txt"), directory.size("a")) == (True, False, None)
    assert directory.usage("a")[0] == 6 and abs(directory.usage("a")[1] - time.time()) < 60
    directory.remove("a")
    assert directory.names() == ["a.txt", "ab"]
    directory.remove("a.txt")
    assert directory.names() == ["ab"] and get("ab/2") == b"123"


def test_a_folder_may_have_characters_that_urls_escape(place):
    directory, get = place
    odd = "é 50% %25 #[x]+&=~*{|}"
    for name in "12":
        write(directory, f"{odd}/{odd}/{name}", b"123")
    inner = directory.child(odd)
    assert (inner.names(), inner.names(odd), inner.usage(odd)[0]) == ([odd], ["1", "2"], 6)
    assert inner.link("copy", 3, inner, f"{odd}/1")
    inner.remove(odd)
    assert inner.names() == ["copy"] and get(f"{odd}/copy") == b"123"


def test_one_of_many_publishers_wins(place):
    directory, get = place
    directory.make()
    assert directory.publish("first", b"1") and not directory.publish("first", b"2")
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: directory.publish("m", bytes([number])), range(8)))
    assert won.count(True) == 1 and get("m") == bytes([won.index(True)]) and get("first") == b"1"
    assert directory.names() == ["first", "m"]


def test_a_linked_file_outlives_its_source(place):
    directory, get = place
    write(directory, "old/f", b"12345")
    directory.make("new")
    old, new = directory.child("old"), directory.child("new")
    assert not new.link("f", 6, old, "f") and not new.link("f", 5, old, "gone") and not new.names()
    assert new.link("f", 5, old, "f")
    directory.remove("old")
    assert get("new/f") == b"12345"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "save").mkdir()
    for number in range(300):
        (tmp_path / "save" / str(number)).touch()
    return tmp_path / "save"


@pytest.mark.parametrize("code", [errno.ENOENT, errno.ESTALE], ids=errno.errorcode.get)
def test_a_folder_goes_though_another_host_is_first_to_each_file(folder, monkeypatch, code):
    def unlink(*args, real=os.unlink, **options):
        real(*args, **options)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "unlink", unlink)
    directory_at(folder.parent).remove("save")
    assert not folder.exists()


@pytest.mark.parametrize(("code", "cause"), [(errno.ENOENT, "stale"), (errno.EACCES, "permissions")])
def test_a_folder_that_stays_is_an_error(folder, monkeypatch, code, cause):
    def unlink(*args, **options):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "unlink", unlink)
    with pytest.raises(CheckpointError, match=f"Cannot remove .*save.*{cause}"):
        directory_at(folder.parent).remove("save")


def test_publishing_where_a_link_cannot_leave_its_folder(folder, monkeypatch):
    def link(source, target):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setattr(os, "link", link)
    directory = directory_at(folder.parent)
    assert directory.publish("m", b"1", scratch="save") and not directory.publish("m", b"2", scratch="save")
    assert (folder.parent / "m").read_bytes() == b"1"


def test_one_publisher_of_a_host_wins_where_there_are_no_links(tmp_path, monkeypatch):
    def link(source, target):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    monkeypatch.setattr(os, "link", link)
    monkeypatch.setattr(os, "rename", lambda *args, real=os.rename: time.sleep(0.1) or real(*args))
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: directory_at(tmp_path).publish("m", bytes([number])), range(8)))
    assert won.count(True) == 1 and (tmp_path / "m").read_bytes() == bytes([won.index(True)])


def test_short_reads_and_writes_are_carried_on(tmp_path, monkeypatch):
    pwrite, preadv, most = os.pwrite, os.preadv, 25 * ALIGN
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, at: pwrite(descriptor, data[:most], at))
    monkeypatch.setattr(os, "preadv", lambda descriptor, into, at: preadv(descriptor, [into[0][:most]], at))
    data, directory, buffer = random.Random(0).randbytes(2 * MIB + 5), directory_at(tmp_path), buffers.allocate(3 * MIB)
    write(directory, "f", data)
    with contextlib.closing(directory.open("f", len(data))) as reader:
        assert buffer[: reader.read_into(0, buffer)] == data == (tmp_path / "f").read_bytes()
