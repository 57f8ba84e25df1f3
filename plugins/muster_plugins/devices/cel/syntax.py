"""The syntax tree of an expression, which the runtime gives out only as `cel.expr.ParsedExpr`.

No package has those messages for Python, so the fields that Muster reads are declared here.
Protobuf carries the others along unchanged.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FIELD = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "int": _FIELD.TYPE_INT64,
    "bool": _FIELD.TYPE_BOOL,
    "text": _FIELD.TYPE_STRING,
    "bytes": _FIELD.TYPE_BYTES,
}
# Each field is its name, number and type. A star marks a repeated one.
_MESSAGES = {
    "Envelope": "type_url 1 text, parsed 2 Parsed",
    "Parsed": "expr 2 Expr",
    "Expr": "id 2 int, constant 3 Constant, ident 4 Ident, select 5 Select, call 6 Call, "
    "list 7 List, map 8 Map, loop 9 Loop",
    "Constant": "text 6 text, bytes 7 bytes",
    "Ident": "name 1 text",
    "Select": "operand 1 Expr, field 2 text, test_only 3 bool",
    "Call": "target 1 Expr, function 2 text, args 3 *Expr",
    "List": "elements 1 *Expr",
    "Map": "message_name 1 text, entries 2 *Entry",
    "Entry": "key 3 Expr, value 4 Expr",
    "Loop": "variable 1 text, range 2 Expr, accumulator 3 text, start 4 Expr, condition 5 Expr, "
    "step 6 Expr, result 7 Expr",
}


def _classes() -> tuple[Any, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="syntax.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, kind in map(str.split, fields.split(", ")):
            label = _FIELD.LABEL_REPEATED if kind[0] == "*" else _FIELD.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            field.type = _SCALARS.get(kind, _FIELD.TYPE_MESSAGE)
            if kind not in _SCALARS:
                field.type_name = "." + kind.lstrip("*")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    envelope, expr = map(pool.FindMessageTypeByName, ("Envelope", "Expr"))
    return message_factory.GetMessageClass(envelope), message_factory.GetMessageClass(expr)


Envelope, Expr = _classes()
