"""The commands that need no data: `demo`, `info` and `recipes`."""

from typing import Annotated

from typer import Argument, echo

from gpuenc.cli.options import DEFAULT_RECIPE, DeviceName
from gpuenc.cli.terminal import monitored, print_table
from gpuenc.recipes.catalog import recipe_summary, recipe_text, shipped_recipes


def demo(device: DeviceName = "auto") -> None:
    """Train and test on crops of two photographs, offline."""
    with monitored() as monitor:
        from gpuenc.jobs.demo import CROP_SIDE, OVERRIDES, demo_split
        from gpuenc.jobs.evaluate import score_split
        from gpuenc.jobs.info import device_name
        from gpuenc.recipes.recipe import load_recipe

        train, test = demo_split()
        score = score_split(load_recipe(DEFAULT_RECIPE, OVERRIDES, device), train, test, 0, monitor)
        classes = score.by_class
        echo(f"Trained on {len(train)} crops of two photographs, and tested on {len(test)} from other areas.")
        print_table([("  " + name, f"{accuracy:.1%}") for name, accuracy in classes.items()])
        echo(f"Accuracy: {score.mean:.1%} (chance is {1 / len(classes):.1%})")
        echo(
            f"Speed: {score.test_images_per_second:,.0f} images/s "
            f"at {CROP_SIDE} x {CROP_SIDE} pixels, on {device_name(device)}"
        )
        echo("\nNext, try your own pictures, with one subfolder for each class:\n  gpuenc evaluate photos/")


def info(device: DeviceName = "auto") -> None:
    """Show versions, the device and the back ends in use."""
    with monitored():
        from gpuenc.jobs.info import info

        for title, table in info(device).items():
            echo(title)
            print_table([("  " + name, value) for name, value in table.items()])


def recipes(name: Annotated[str | None, Argument(metavar="[NAME]")] = None) -> None:
    """List the recipes, or print one to copy and edit."""
    with monitored():
        if name is None:
            print_table([(shipped, recipe_summary(shipped)) for shipped in shipped_recipes()])
        else:
            echo(recipe_text(name), nl=False)
