"""The part of BVLC Caffe 1.0's protobuf schema that exports use, built without protoc."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "number type"; a star marks a repeated one.
_LAYER_OPTIONS: dict[str, tuple[int, dict[str, str]]] = {
    "batch_norm": (139, {"use_global_stats": "1 bool", "eps": "3 float"}),
    "concat": (104, {"axis": "2 int32"}),
    "convolution": (
        106,
        {
            "num_output": "1 uint32",
            "bias_term": "2 bool",
            "pad": "3 uint32*",
            "kernel_size": "4 uint32*",
            "group": "5 uint32",
            "stride": "6 uint32*",
            "dilation": "18 uint32*",
        },
    ),
    "eltwise": (110, {"operation": "1 EltwiseOp", "coeff": "2 float*"}),
    "elu": (140, {"alpha": "1 float"}),
    "inner_product": (117, {"num_output": "1 uint32", "bias_term": "2 bool"}),
    "input": (143, {"shape": "1 BlobShape*"}),
    "mvn": (120, {"normalize_variance": "1 bool"}),
    "pooling": (
        121,
        {
            "pool": "1 PoolMethod",
            "kernel_size": "2 uint32",
            "stride": "3 uint32",
            "pad": "4 uint32",
            "kernel_h": "5 uint32",
            "kernel_w": "6 uint32",
            "stride_h": "7 uint32",
            "stride_w": "8 uint32",
            "pad_h": "9 uint32",
            "pad_w": "10 uint32",
            "global_pooling": "12 bool",
        },
    ),
    "power": (122, {"power": "1 float", "scale": "2 float", "shift": "3 float"}),
    "relu": (123, {"negative_slope": "1 float"}),
    "reshape": (133, {"shape": "1 BlobShape"}),
    "scale": (142, {"axis": "1 int32", "bias_term": "4 bool"}),
    "slice": (126, {"slice_point": "2 uint32*", "axis": "3 int32"}),
    "softmax": (125, {"axis": "2 int32"}),
}
_MESSAGES = {
    "NetParameter": {"name": "1 string", "layer": "100 LayerParameter*"},
    "LayerParameter": {
        "name": "1 string",
        "type": "2 string",
        "bottom": "3 string*",
        "top": "4 string*",
        "blobs": "7 BlobProto*",
        **{f"{kind}_param": f"{number} {kind}" for kind, (number, _) in _LAYER_OPTIONS.items()},
    },
    # Caffe's `data` is packed floats. On the wire those are bytes, which protobuf copies far faster.
    "BlobProto": {"data": "5 bytes", "shape": "7 BlobShape"},
    "BlobShape": {"dim": "1 int64*"},
    **{kind: fields for kind, (_, fields) in _LAYER_OPTIONS.items()},
}
_ENUMS = {"EltwiseOp": {"PROD": 0, "SUM": 1, "MAX": 2}, "PoolMethod": {"MAX": 0, "AVE": 1}}


def _build_pool() -> descriptor_pool.DescriptorPool:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, description in fields.items():
            number, kind = description.rstrip("*").split()
            label = Field.LABEL_REPEATED if description.endswith("*") else Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind in _ENUMS:
                values = [{"name": value, "number": code} for value, code in _ENUMS[kind].items()]
                message.enum_type.add(name=kind, value=values)
                field.type, field.type_name = Field.TYPE_ENUM, f".caffe.{name}.{kind}"
            elif kind in _MESSAGES:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".caffe.{kind}"
            else:
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
    # A pool of our own cannot clash with pycaffe's in the same process.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build_pool()
NetParameter: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("caffe.NetParameter"))
LayerParameter: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("caffe.LayerParameter"))
