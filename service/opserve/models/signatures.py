"""Says in the server how one version's inputs and outputs differ from another's."""

from collections.abc import Iterator, Sequence

from opserve.codecs.signature import Port, Signature


def signature_changes(old: Signature, new: Signature) -> list[str]:
    return [*input_changes(old, new), *_changes("output", old.outputs, new.outputs)]


def input_changes(old: Signature, new: Signature) -> list[str]:
    return list(_changes("input", old.inputs, new.inputs))


def _changes(side: str, old: Sequence[Port], new: Sequence[Port]) -> Iterator[str]:
    before, after = ({port.name: port for port in ports} for ports in (old, new))
    for name, port in before.items():
        if name not in after:
            yield f"{side} {name!r} is gone"
        elif _differ(side, port, after[name]):
            yield f"{side} {name!r} was {_show(port)} and is {_show(after[name])}"
    yield from (
        f"{side} {name!r} ({_show(port)}) is new" for name, port in after.items() if name not in before
    )
    # Inputs go by name, but many clients of the Open Inference Protocol take outputs by position.
    if side == "output" and before.keys() == after.keys() and list(before) != list(after):
        yield f"the outputs now come in the order {list(after)}"


def _differ(side: str, old: Port, new: Port) -> bool:
    """The name of a free dimension means nothing to a caller, nor does a shape that was not inferred."""
    if side == "output" and (old.shape is None or new.shape is None):
        return _type_of(old) != _type_of(new)
    return _show(old) != _show(new)


def _type_of(port: Port) -> str:
    holder = "" if port.kind == "tensor" else f"{port.kind.replace('_', ' ')} of "
    key = f"{port.key_datatype} to " if port.key_datatype else ""
    return f"{'optional ' * port.optional}{holder}{key}{port.datatype}"


def _show(port: Port) -> str:
    if port.shape is None:
        return f"{_type_of(port)} of any shape"
    return f"{_type_of(port)} {[size if isinstance(size, int) else -1 for size in port.shape]}"
