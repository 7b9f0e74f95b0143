"""The export command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gradckpt.errors import GradckptError

from . import options
from .recipe import recipe_for


def export_command(
    model: options.ModelArgument,
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="net.onnx, or net.prototxt for Caffe (and net.caffemodel).")
    ],
    weights: options.WeightsOption = None,
    inputs: options.InputOption = None,
    args: options.ArgOption = None,
    opset: Annotated[int | None, Option("--opset", metavar="N", help="The ONNX opset. Default: torch's.")] = None,
    tolerance: Annotated[
        float | None,
        Option("--tolerance", metavar="SHARE", help="The largest relative difference from torch. Default: 1e-4."),
    ] = None,
) -> None:
    """Write MODEL for inference, as ONNX or Caffe.

    The result is run in onnxruntime or OpenCV, and kept only if it matches torch.

    \b
    Examples:
      gradckpt export model.py -o net.onnx --weights best.pt --input 1x3x224x224
      gradckpt export model_ckpt.py -o net.prototxt --weights best.pt
    """
    # A file compiled for a GPU must export on a machine without one.
    recipe = recipe_for(model).with_options(args=args, inputs=inputs, device="cpu")
    if recipe.generated and not weights:
        raise GradckptError(
            f"{recipe.generated} holds no weights",
            hint='save them with `torch.save(model.state_dict(), "best.pt")`, and pass `--weights best.pt`',
        )

    from gradckpt.exporting.api import DEFAULT_TOLERANCE, check_request, export

    from .loading import load

    tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
    check_request(output.expanduser(), opset, tolerance)
    loaded = load(recipe, weights)
    exported = export(loaded.model, loaded.args, output, kwargs=loaded.kwargs, opset=opset, tolerance=tolerance)
    print(f"Weights   {weights or 'as the model was built; pass --weights for trained ones'}\n{exported}")
