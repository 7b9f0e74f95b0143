"""One HTML page that holds its own scripts and data, so that it opens offline."""

from importlib.resources import files

import jinja2
import plotly.offline

from gradckpt.profiling import figures
from gradckpt.profiling.results import Profile
from gradckpt.profiling.text import count_of
from gradckpt.units import format_bytes


def render(profile: Profile) -> str:
    charts = {"trade-off": figures.trade_off(profile), "timeline": figures.memory_over_the_step(profile)}
    for index, breakdown in enumerate(profile.breakdowns.values()):
        charts[f"peak-{index}"] = figures.alive_at_the_peak(breakdown)
        if breakdown.segments:
            charts[f"segments-{index}"] = figures.segment_bars(breakdown.segments)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(bytes=format_bytes, count_of=count_of)
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    page = template.render(
        profile=profile,
        colours=figures.colours(profile),
        kind_colours=figures.KIND_COLOURS,
        charts={name: figure.to_plotly_json() for name, figure in charts.items()},
        plotly=plotly.offline.get_plotlyjs(),
    )
    # A file name that is not valid UTF-8 reaches us with lone surrogates.
    return page.encode(errors="backslashreplace").decode()
