"""Small ONNX models, written in ONNX's text format."""

import onnx.parser


def parse_model(signature, body, functions=""):
    """Return the model whose graph has `signature` and `body`, with the local `functions`."""
    header = '<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1, "local": 1]>'
    return onnx.parser.parse_model(f"{header} policy {signature} {{ {body} }} {functions}")


def build_constant_model(features, action=0.0):
    """Return a serialized model that maps each row of `features` values to `[action]`."""
    body = f"""
        axes = Constant <value_ints = [1]> ()
        zero = Constant <value_float = 0.0> ()
        offset = Constant <value_float = {float(action)}> ()
        total = ReduceSum(observation, axes)
        zeros = Mul(total, zero)
        action = Add(zeros, offset)
    """
    signature = f"(float[n, {features}] observation) => (float[n, 1] action)"
    return parse_model(signature, body).SerializeToString()
