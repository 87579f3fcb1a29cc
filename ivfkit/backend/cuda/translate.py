"""Python functions that return one arithmetic expression, as CUDA with the same rounding."""

import ast
import inspect
from collections.abc import Callable

import numpy as np

_TYPES = {"float": "double", "int": "long long", "np.float32": "float", "np.int32": "int"}
_CALLS = {"min": "least", "max": "greatest", "math.sqrt": "sqrt", "np.float32": "float", "np.int32": "int"}
_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Div: "/", ast.LShift: "<<", ast.RShift: ">>", ast.BitAnd: "&", ast.Gt: ">"}

# A product is spelled out, or the compiler would fuse it with a sum.
PRELUDE = """\
template <typename A, typename B> __device__ __forceinline__ auto times(A a, B b) { return a * b; }
__device__ __forceinline__ float times(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double times(double a, double b) { return __dmul_rn(a, b); }
template <typename A, typename B> __device__ __forceinline__ auto least(A a, B b) { return b < a ? b : a; }
template <typename A, typename B> __device__ __forceinline__ auto greatest(A a, B b) { return b > a ? b : a; }"""


def to_cuda(function: Callable[..., object]) -> str:
    def text(node: ast.AST | None) -> str:
        match node:
            case ast.Constant(value):
                return repr(value)
            case ast.Name(name):
                value = function.__globals__.get(name) if name.isupper() else name
                return f"float({value})" if isinstance(value, np.float32) else str(value)
            case ast.BinOp(left, ast.Mult(), right):
                return f"times({text(left)}, {text(right)})"
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return f"({text(left)} {_SIGNS[type(sign)]} {text(right)})"
            case ast.IfExp(test, chosen, otherwise):
                return f"({text(test)} ? {text(chosen)} : {text(otherwise)})"
            case ast.Call(ast.Attribute(viewed, "view")):
                return f"__float_as_int({text(viewed)})"
            case ast.Call(called, arguments):
                return f"{_CALLS.get(name := ast.unparse(called), name)}({', '.join(map(text, arguments))})"
        raise SyntaxError(f"{function.__name__} holds {node}, which has no form in CUDA")

    def kind(annotation: ast.expr | None) -> str:
        return _TYPES[ast.unparse(annotation) if annotation else ""]

    match ast.parse(inspect.getsource(function)).body:
        case [ast.FunctionDef(name, parameters, [*_, ast.Return(result)], returns=returns)]:
            listed = ", ".join(f"{kind(each.annotation)} {each.arg}" for each in parameters.args)
            return f"__device__ __forceinline__ {kind(returns)} {name}({listed}) {{ return {text(result)}; }}"
    raise SyntaxError(f"{function.__name__} must end by returning one expression")
