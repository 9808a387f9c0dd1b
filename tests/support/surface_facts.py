"""A public surface is a set of facts, one a line, such as `command serve takes --port`."""


def broken(released, current):
    """The released facts that are gone, and the new demands on anything that was released."""
    gone = {f"gone: {fact}" for fact in released - current if " requires " not in fact}
    demands = (fact for fact in current - released if " requires " in fact)
    return sorted(gone | {f"new: {fact}" for fact in demands if fact.partition(" requires ")[0] in released})


def schema_facts(subject, schema):
    """The fields and choices of a JSON Schema."""
    yield subject
    for choice in [*schema.get("enum", ()), *([schema["const"]] if "const" in schema else [])]:
        yield f"{subject} may be {choice}"
    for name in schema.get("required", ()):
        yield f"{subject} requires {name}"
    for name, field in schema.get("properties", {}).items():
        yield from schema_facts(f"{subject}.{name}", field)
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from schema_facts(subject, inner)
    if isinstance(schema.get("items"), dict):
        yield from schema_facts(f"{subject}[]", schema["items"])
