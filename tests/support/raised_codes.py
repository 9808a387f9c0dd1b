"""Finds the codes that source files raise, by following each `code` argument back to its literals."""

import ast
import itertools
import re
from collections import defaultdict

from opserve.errors import STATUSES

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = _FUNCTIONS | ast.Module | ast.GeneratorExp | ast.ListComp | ast.SetComp | ast.DictComp
_STATUSES = {kind.__name__: status for kind, status in STATUSES.items()}
_EACH = None  # in a path of indices, every item of a tuple
_CPP_COMMENT_OR_LITERAL = re.compile(r"""//.*|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')""")
_CPP_CALL = re.compile(r"(?<!void )\b(bad_request|too_large)\(")
_CPP_CODES = re.compile(r'\s*(?:"(\w+)"|[^,;?]+\?\s*"(\w+)"\s*:\s*"(\w+)")\s*,')


class UntraceableCode(Exception):
    pass


def raised_codes(files):
    """Each code, with the statuses and severities that its source states. A bare OpserveError states none."""
    source, found = _Source(file for file in files if file.suffix == ".py"), defaultdict(set)
    for expression, places in source.code_expressions():
        for code in source.strings(expression):
            found[code] |= places
    for file in files:
        for code, status in _cpp_codes(file) if file.suffix != ".py" else ():
            found[code].add(status)
    return dict(found)


def _cpp_codes(file):
    """The C++ raises through the two functions of service/native/errors.h."""
    text = _CPP_COMMENT_OR_LITERAL.sub(lambda match: match[1] or "", file.read_text())
    for call in _CPP_CALL.finditer(text):
        if call[1] == "too_large":
            yield "too_large", _STATUSES["TooLarge"]
        elif codes := _CPP_CODES.match(text, call.end()):
            yield from ((code, _STATUSES["BadRequest"]) for code in codes.groups() if code)
        else:
            line = text.count("\n", 0, call.start()) + 1
            raise UntraceableCode(f"{file}:{line}: write the code as a literal, or as a choice of two")


class _Source:
    """Functions and classes are matched by name, so a module may move anywhere."""

    def __init__(self, files):
        self.calls, self.functions, self.classes = defaultdict(list), defaultdict(list), {}
        for file in files:
            for node in ast.walk(ast.parse(file.read_text())):
                node.file = file
                for child in ast.iter_child_nodes(node):
                    child.scope = node if isinstance(node, _SCOPES) else node.scope
                if isinstance(node, ast.Call) and _name(getattr(node.func, "value", None)) != "log":
                    self.calls[_name(node.func)].append(node)
                elif isinstance(node, _FUNCTIONS):
                    self.functions[node.name].append(node)
                elif isinstance(node, ast.ClassDef):
                    self.classes[node.name] = node

    def code_expressions(self):
        for name in {*self.classes, *_STATUSES, "OpserveError"}:
            ancestry = list(self._ancestry(name))
            if not {*_STATUSES, "OpserveError"}.isdisjoint(ancestry):
                status = set([_STATUSES[kind] for kind in ancestry if kind in _STATUSES][:1])
                for statement in getattr(self.classes.get(name), "body", ()):
                    yield from ((value, status) for value, _ in _bindings(statement, "code"))
                yield from ((_argument(call, None, "code"), status) for call in self.calls[name])
        for call in self.calls["Problem"]:
            yield _argument(call, 1, "code"), self.strings(_argument(call, 0, "severity"))
        for call in self.calls["GraphError"]:  # a spec's reader turns each into a problem
            yield _argument(call, 0, "code"), {"error"}

    def _ancestry(self, name):
        yield name
        for base in getattr(self.classes.get(name), "bases", ()):
            if _name(base) != name:
                yield from self._ancestry(_name(base))

    def strings(self, node, path=()):
        """The strings that `node`, indexed by `path`, can be."""
        match node:
            case None | ast.Constant(value=None) | ast.Attribute(attr="code"):
                return set()  # `error.code` passes on a code that was raised elsewhere
            case ast.Constant(value=str(text)) if not path:
                return {text}
            case ast.JoinedStr(values=parts):
                return set(map("".join, itertools.product(*map(self.strings, parts))))
            case ast.FormattedValue(value=value):
                return self.strings(value)
            case ast.Subscript(value=value, slice=ast.Constant(value=int(index))):
                return self.strings(value, (index, *path))
            case ast.Tuple(elts=items) | ast.List(elts=items) if path:
                origins = [(item, path[1:]) for item in (items if path[0] is _EACH else [items[path[0]]])]
            case ast.IfExp():
                origins = [(node.body, path), (node.orelse, path)]
            case ast.BoolOp(values=values):
                origins = [(value, path) for value in values]
            case ast.Call():
                origins = [
                    (inner.value, path)
                    for definition in self._callees(node)
                    for inner in ast.walk(definition)
                    if isinstance(inner, ast.Return) and inner.scope is definition
                ]
            case ast.Name(id=name):
                origins = [(value, (*steps, *path)) for value, steps in self._origins(name, node.scope)]
            case _:
                origins = []
        if not origins:
            raise UntraceableCode(f"{node.file}:{node.lineno}: write `{ast.unparse(node)}` as a literal code")
        return set().union(*(self.strings(*origin) for origin in origins))

    def _origins(self, name, scope):
        statements = (node for node in ast.walk(scope) if getattr(node, "scope", None) is scope)
        found = [binding for statement in statements for binding in _bindings(statement, name)]
        if isinstance(scope, _FUNCTIONS):
            found += self._passed(name, scope)
        return found if found or isinstance(scope, ast.Module) else self._origins(name, scope.scope)

    def _passed(self, name, function):
        """The default of a parameter, and what each caller gives for it."""
        signature = function.args
        positional = [
            p.arg for p in (*signature.posonlyargs, *signature.args) if p.arg not in ("self", "cls")
        ]
        defaults = dict(zip(reversed(positional), reversed(signature.defaults), strict=False))
        defaults |= {p.arg: d for p, d in zip(signature.kwonlyargs, signature.kw_defaults, strict=True)}
        if name not in (*positional, *defaults):
            return []
        position = positional.index(name) if name in positional else None
        calls = [call for call in self.calls[function.name] if function in self._callees(call)]
        given = [_argument(call, position, name) for call in calls]
        return [(value, ()) for value in (defaults.get(name), *given)]

    def _callees(self, call):
        named = self.functions[_name(call.func)]
        return [function for function in named if function.file == call.file] or named


def _name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _argument(call, position, name):
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _bindings(statement, name):
    """Each expression that a statement binds `name` from, with the indices that lead to it there."""
    match statement:
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) | ast.NamedExpr(target=target):
            value, path = statement.value, ()
        case ast.For(target=target) | ast.comprehension(target=target):
            value, path = statement.iter, (_EACH,)
        case _:
            return
    if isinstance(target, ast.Name) and target.id == name:
        yield value, path
    for index, item in enumerate(getattr(target, "elts", ())):
        if isinstance(item, ast.Name) and item.id == name:
            yield value, (*path, index)
