"""Marks on two axes, as SVG. Places are percentages, so a chart takes any width and its text keeps its size."""

import math
from collections.abc import Iterable
from typing import Literal
from xml.etree.ElementTree import Element

from holdall.app.report.axes import Axis
from holdall.app.report.markup import tag

Point = tuple[float, float]

KEY_SHAPES = {
    "level": ("line", {"x2": "100%", "y1": "50%", "y2": "50%"}),
    "upright": ("line", {"x1": "50%", "x2": "50%", "y2": "100%"}),
    "dot": ("circle", {"cx": "50%", "cy": "50%", "r": "4"}),
}


class Chart:
    """A mark's `style` is a class of style.css."""

    def __init__(self, x: Axis, y: Axis) -> None:
        self.x, self.y = x, y
        self._marks: list[Element] = []
        self._keys: list[Element] = []
        for tick, text in x.ticks.items():
            self.segment((tick, y.low), (tick, y.high), "grid")
            self._marks.append(tag("text", text, x=self._at((tick, y.low))[0], y="100%", dy="18", class_="x"))
        for tick, text in y.ticks.items():
            self.segment((x.low, tick), (x.high, tick), "grid")
            self._marks.append(tag("text", text, x="-8", y=self._at((x.low, tick))[1], dy="4", class_="y"))
        self._marks.append(tag("text", x.title, x="50%", y="100%", dy="38", class_="x"))
        self._marks.append(tag("text", y.title, x="-54", y="-16"))

    def segment(self, start: Point, end: Point, style: str) -> None:
        (x1, y1), (x2, y2) = self._at(start), self._at(end)
        self._marks.append(tag("line", x1=x1, y1=y1, x2=x2, y2=y2, class_=style))

    def dot(self, point: Point, style: str, hint: str) -> None:
        if all(map(math.isfinite, point)):
            x, y = self._at(point)
            self._marks.append(tag("circle", tag("title", hint), cx=x, cy=y, r="4", class_=style))

    def curve(self, points: Iterable[Point], style: str) -> None:
        """Through the points that are finite."""
        finite = [point for point in points if all(map(math.isfinite, point))]
        if len(finite) == 1:
            self.dot(finite[0], style, f"{finite[0][1]:.4f}")
        elif finite:
            # A polyline takes no percentages, so it lies in a box of 100 by 100 that is stretched over the chart.
            path = " ".join(",".join(self._at(point)).replace("%", "") for point in finite)
            line = tag("polyline", points=path, class_=style)
            self._marks.append(tag("svg", line, viewBox="0 0 100 100", preserveAspectRatio="none"))

    def key(self, text: str, style: str, shape: Literal["level", "upright", "dot"] = "level") -> None:
        name, attributes = KEY_SHAPES[shape]
        mark = tag(name, **attributes, class_=style)
        self._keys.append(tag("li", tag("svg", mark, aria_hidden="true"), text))

    def figure(self, title: str, description: str, reading: str) -> Element:
        """The description stands for the picture in a screen reader. `reading` says how to read it."""
        picture = tag("svg", tag("title", title), tag("desc", description), *self._marks, role="img")
        return tag(
            "figure",
            tag("h3", title),
            tag("div", picture, class_="plot"),
            tag("ul", *self._keys, class_="keys"),
            tag("figcaption", reading),
        )

    def _at(self, point: Point) -> tuple[str, str]:
        return f"{round(self.x.place(point[0]), 2):g}%", f"{round(100 - self.y.place(point[1]), 2):g}%"
