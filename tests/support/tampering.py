"""Edit a checkpoint's description and recompute its hashes, as a faulty or hostile writer might."""

import json

import xxhash


def manifest_path(path):
    (found,) = path.glob("shardkeep-*.json")
    return found


def manifest_of(path):
    manifest = json.loads(manifest_path(path).read_bytes())
    del manifest["checksum"]
    return manifest


def seal(path, manifest):
    """Write a manifest, given as a dict or as JSON, with a sound checksum."""
    body = (manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode())[:-1]
    manifest_path(path).write_bytes(body + b',"checksum":"%s"}\n' % xxhash.xxh3_64_hexdigest(body).encode())


def header_of(path, record):
    return json.loads((path / record["name"]).read_bytes()[8 : record["header_size"]])


def put_header(path, record, header):
    """Replace a data file's header, and bring its `record` up to date."""
    file = path / record["name"]
    _write(file, record, header, file.read_bytes()[record["header_size"] :])


def entries_of(path, record):
    body = (path / record["name"]).read_bytes()[record["header_size"] :]
    return {name: body[slice(*entry["data_offsets"])] for name, entry in header_of(path, record).items()}


def put_bytes(path, record, name, data):
    """Replace a small `U8` entry of a data file of small entries, and bring all hashes up to date."""
    header, entries = header_of(path, record), entries_of(path, record) | {name: data}
    del entries["hashes"]
    entries["hashes"] = b"".join(xxhash.xxh3_64_digest(each)[::-1] for each in entries.values())
    header[name]["shape"], at = [len(data)], 0
    for each, contents in entries.items():
        header[each]["data_offsets"] = [at, at := at + len(contents)]
    record["table_hash"] = xxhash.xxh3_64_hexdigest(entries["hashes"])
    _write(path / record["name"], record, header, b"".join(entries.values()))


def _write(file, record, header, body):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 4096)
    head = len(text).to_bytes(8, "little") + text
    file.write_bytes(head + body)
    record.update(size=len(head + body), header_size=len(head), header_hash=xxhash.xxh3_64_hexdigest(head))
