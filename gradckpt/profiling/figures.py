"""The report's charts."""

import html
from collections import Counter
from collections.abc import Sequence

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from gradckpt.profiling.breakdown import Breakdown, Holding, Segment
from gradckpt.profiling.results import Profile, Run
from gradckpt.profiling.text import duration
from gradckpt.units import format_bytes

KIND_COLOURS = {"activation": "#9ecae9", "replayed": "#a8dba0", "gradient": "#fdbf86", "workspace": "#d9c2e6"}
_EAGER, _OURS, _MODULE = "#475160", "#1668c1", "#eef1f5"
_OUR_COLOURS = [_OURS, "#19a3a3", "#6f4bc4", "#3b8f3b", "#0b3a6e"]
_PEER_COLOURS = ["#e07b10", "#c2403b", "#a8791f", "#cf5aa3", "#8a5a44"]
_MIB = 2**20
_MOST_TICKS = 40


def _text(text: str) -> str:
    """Plotly reads tags and entities in labels."""
    return html.escape(text, quote=False)


def _styled(figure: go.Figure, height: int, **layout: object) -> go.Figure:
    legend = {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"}
    font = {"family": "system-ui, sans-serif", "size": 12, "color": "#1f2733"}
    figure.update_layout(
        template="none", height=height, font=font, legend=legend, margin={"l": 60, "r": 20, "t": 20, "b": 50}
    )
    axis = {"automargin": True, "gridcolor": _MODULE, "exponentformat": "none"}
    figure.update_xaxes(axis).update_yaxes(axis)
    return figure.update_layout(**layout)


def colours(profile: Profile) -> dict[str, str]:
    ours = [run.method for run in profile.runs if run.is_ours]
    ours.sort(key=lambda method: method != profile.featured.method)
    peers = [run.method for run in profile.runs[1:] if not run.is_ours]
    paired = [*zip(ours, _OUR_COLOURS * len(ours)), *zip(peers, _PEER_COLOURS * len(peers))]
    return {"eager": _EAGER, **dict(paired)}


def trade_off(profile: Profile) -> go.Figure:
    """Measured memory against measured time, or predicted against predicted if nothing was timed."""
    is_timed = any(run.step_seconds for run in profile.runs)

    def point(run: Run) -> tuple[float, float] | None:
        nbytes, time = (
            (run.peak_bytes, run.step_seconds) if is_timed else (run.predicted_peak_bytes, run.predicted_time_ratio)
        )
        return None if nbytes is None or time is None else (nbytes / _MIB, time * (1e3 if is_timed else 1))

    figure, palette = go.Figure(), colours(profile)
    points = {run.method: place for run in profile.runs if (place := point(run))}
    curve = sorted(place for method, place in points.items() if profile[method].is_ours or method == "eager")
    xs, ys = [x for x, _ in curve], [y for _, y in curve]
    figure.add_scatter(x=xs, y=ys, mode="lines", line={"color": _OURS, "width": 1}, hoverinfo="skip", showlegend=False)
    for run in profile.runs:
        if run.method in points:
            x, y = points[run.method]
            time = duration(run.step_seconds, run.step_seconds_spread) if is_timed else f"{y:.2f} of eager's time"
            figure.add_scatter(
                x=[x],
                y=[y],
                name=_text(run.method),
                mode="markers",
                marker={"color": palette[run.method], "size": 12, "symbol": "circle" if run.is_ours else "diamond"},
                error_y={"array": [1e3 * (run.step_seconds_spread or 0)], "color": palette[run.method], "thickness": 1},
                hovertext=f"{_text(run.method)}<br>{format_bytes(x * _MIB)}, {time}",
                hoverinfo="text",
            )
        elif is_timed and run.predicted_peak_bytes:
            label = f"{_text(run.method)}: {run.status} (predicted memory)"
            line = {"color": palette[run.method], "dash": "dot"}
            figure.add_vline(run.predicted_peak_bytes / _MIB, line=line, name=label, showlegend=True)
    how = "measured" if is_timed else "predicted"
    time_title = "Step time, ms (measured)" if is_timed else "Time / eager's (predicted)"
    return _styled(
        figure,
        370,
        xaxis={"title": f"Step memory, MiB ({how})", "rangemode": "tozero"},
        yaxis={"title": time_title, "rangemode": "tozero"},
        # No step takes no time, so that corner is empty.
        legend={"orientation": "v", "x": 0.02, "y": 0.02, "bgcolor": "rgba(0, 0, 0, 0)"},
    )


def memory_over_the_step(profile: Profile) -> go.Figure:
    figure, palette = go.Figure(), colours(profile)
    for method, breakdown in profile.breakdowns.items():
        length, moments = profile[method].predicted_time_ratio or 1, breakdown.timeline
        is_shown = method in ("eager", profile.featured.method)
        figure.add_scatter(
            x=[round(moment.start * length, 5) for moment in moments],
            y=[round(moment.nbytes / _MIB, 4) for moment in moments],
            name=_text(method),
            mode="lines",
            line={"color": palette[method], "width": 1.2, "shape": "hv"},
            fill="tozeroy",
            fillcolor=f"rgba({', '.join(map(str, bytes.fromhex(palette[method][1:])))}, 0.1)",
            text=[_text(moment.doing) for moment in moments],
            hovertemplate="%{y:,.1f} MiB in %{text}",
            visible=is_shown or "legendonly",
        )
    return _styled(
        figure,
        370,
        showlegend=True,
        xaxis={"title": "Time, in eager steps (predicted)"},
        yaxis={"title": "Memory, MiB (predicted)", "rangemode": "tozero"},
    )


def alive_at_the_peak(breakdown: Breakdown) -> go.Figure:
    """A box for each module path, which opens on a click, with the tensors innermost."""
    totals: Counter[tuple[str, ...]] = Counter()
    kinds: dict[tuple[str, ...], Counter[str]] = {}
    for holding in breakdown.at_peak:
        for depth in range(len(_path(holding)) + 1):
            totals[_path(holding)[:depth]] += holding.nbytes
            kinds.setdefault(_path(holding)[:depth], Counter())[holding.kind] += holding.nbytes
    ids = {path: f"module {index}" for index, path in enumerate(totals)}
    parents = {path[:-1] for path in totals if path}

    def colour(path: tuple[str, ...]) -> str:
        return _MODULE if len(path) < 2 and path in parents else KIND_COLOURS[kinds[path].most_common(1)[0][0]]

    boxes = [
        (
            ids[path],
            ids[path[:-1]] if path else "",
            ".".join(path[-2:]) or "all",
            ".".join(path) or "all",
            nbytes,
            colour(path),
        )
        for path, nbytes in totals.items()
    ]
    for index, held in enumerate(breakdown.at_peak):
        about = " ".join(filter(None, [held.kind, held.name, held.shape, held.module and f"in {held.module}"]))
        boxes.append((f"tensor {index}", ids[_path(held)], held.name, about, held.nbytes, KIND_COLOURS[held.kind]))
    box_ids, box_parents, labels, abouts, sizes, box_colours = zip(*boxes) if boxes else [()] * 6
    treemap = go.Treemap(
        ids=box_ids,
        parents=box_parents,
        # A box that is open shows its label, on one line, and a closed one shows its text.
        labels=[f"{_text(label)}  {format_bytes(nbytes)}" for label, nbytes in zip(labels, sizes)],
        text=[f"{_text(label)}<br>{format_bytes(nbytes)}" for label, nbytes in zip(labels, sizes)],
        textinfo="text",
        hovertext=[f"{_text(about)}<br>{format_bytes(nbytes)}" for about, nbytes in zip(abouts, sizes)],
        hoverinfo="text",
        values=sizes,
        branchvalues="total",
        maxdepth=3,
        marker={
            "colors": box_colours,
            "line": {"color": "white", "width": 1},
            "pad": {"t": 20, "l": 3, "r": 3, "b": 3},
        },
        textfont={"color": "#1f2733"},
    )
    return _styled(go.Figure(treemap), 340, margin={"l": 0, "r": 0, "t": 24, "b": 0})


def _path(holding: Holding) -> tuple[str, ...]:
    return tuple(filter(None, holding.module.split(".")))


def segment_bars(segments: Sequence[Segment]) -> go.Figure:
    figure = make_subplots(rows=2, cols=1, shared_xaxes=True, vertical_spacing=0.08)
    places = list(range(len(segments)))
    hovers = [f"jojo_{index}: {_text(each.modules)}<br>{each.summary}" for index, each in enumerate(segments)]
    rows = [
        ("Kept, MiB", [segment.kept_bytes / _MIB for segment in segments], KIND_COLOURS["activation"]),
        ("Ops replayed", [len(segment.replays) for segment in segments], KIND_COLOURS["replayed"]),
    ]
    for row, (title, heights, colour) in enumerate(rows, start=1):
        figure.add_bar(x=places, y=heights, marker_color=colour, hovertext=hovers, hoverinfo="text", row=row, col=1)
        figure.update_yaxes(title=title, rangemode="tozero", row=row, col=1)
    ticks = places[:: len(segments) // _MOST_TICKS + 1]
    labels = [_text(_shortened(segments[tick].modules)) for tick in ticks]
    figure.update_xaxes(tickvals=ticks, ticktext=labels, tickangle=-40, ticklabeloverflow="allow", showgrid=False)
    return _styled(figure, 330, showlegend=False)


def _shortened(text: str, most: int = 24) -> str:
    return text if len(text) <= most else f"…{text[1 - most :]}"
