"""Shorthand for tests that use a Store directly, or lay out model folders."""

from opserve.store.store import Store


def add(store, name, content, *, activate=True, info=None):
    """Stores bytes as model.onnx, or a dict of paths and bytes. The store never looks inside."""
    files = content if isinstance(content, dict) else {"model.onnx": content}
    with store.staging() as folder:
        write_tree(folder, files)
        return store.add_version(name, folder, list(files), info or {}, activate=activate)


def contents(store, name, version):
    folder = store.fetch(name, version)
    return {file.path: (folder / file.path).read_bytes() for file in version.files}


def everything(folder):
    """What a server that starts on the folder would serve, with every file read and checked."""
    store = Store(str(folder), folder.with_name("cache"))
    return {
        record.name: (
            record.default_version,
            dict(record.settings),
            {number: contents(store, record.name, version) for number, version in record.versions.items()},
        )
        for record in store.changes()
        if record.versions or record.settings
    }


def write_tree(root, files):
    """Writes a dict of relative paths and text, bytes or ModelProtos."""
    for path, content in files.items():
        data = content.encode() if isinstance(content, str) else content
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data if isinstance(data, bytes) else data.SerializeToString())
    return root
