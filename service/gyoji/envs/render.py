"""Offscreen rendering of a scene to an RGB image."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from gyoji.core.arrays import Array
from gyoji.core.scene import Map, Point, Scene, Vehicle

SPEED_COLORS = ("#d7352b", "#f2b134", "#2fa866")
KIND_COLORS = {"av": "#2f6bff", "ems": "#c026d3"}

_SIZE_PX = 640
_MARGIN_PX = 24
_FREE_FLOW_SPEED = 10.0
_GROUND, _ROAD, _ZONE, _OVERFULL, _INACTIVE = "#f4f5f7", "#c3c8d1", "#e2e6ed", "#f5a9a3", "#6b7280"
_SIGNAL_COLORS = {"g": "#1f9d55", "y": "#f2b134", "u": "#f2b134", "r": "#d7352b", "s": "#d7352b"}
_SPEED_STOPS = np.array([ImageColor.getrgb(color) for color in SPEED_COLORS])


class Renderer:
    """Draws `road_map` once, and each scene on a copy of that background."""

    def __init__(self, road_map: Map) -> None:
        self._map = road_map
        shapes = [lane.shape for lane in road_map.lanes] + [zone.shape for zone in road_map.zones]
        points = np.array([point for shape in shapes for point in shape] or [(0.0, 0.0)])
        low, high = points.min(axis=0), points.max(axis=0)
        self._center = (low + high) / 2
        self._px_per_m = (_SIZE_PX - 2 * _MARGIN_PX) / max(1.0, float((high - low).max()))
        self._background = Image.new("RGB", (_SIZE_PX, _SIZE_PX), _GROUND)
        canvas = ImageDraw.Draw(self._background)
        for zone in road_map.zones:
            canvas.polygon(self._to_pixels(zone.shape), _ZONE, _ROAD)
        for outline in road_map.junctions:
            canvas.polygon(self._to_pixels(outline), _ROAD)
        for lane in road_map.lanes:
            canvas.line(
                self._to_pixels(lane.shape), _ROAD, self._to_pixel_width(lane.width, 1), "curve"
            )

    def draw_scene(self, scene: Scene) -> Array:
        """Return `scene` as a uint8 image of shape (640, 640, 3)."""
        image = self._background.copy()
        canvas = ImageDraw.Draw(image)
        for zone in self._map.zones:
            if zone.capacity is not None and scene.zone_loads.get(zone.id, 0) > zone.capacity:
                canvas.polygon(self._to_pixels(zone.shape), _OVERFULL)
        for head in self._map.signal_heads:
            color = _SIGNAL_COLORS.get(scene.signals[head.signal][head.index].lower(), _INACTIVE)
            canvas.circle(self._to_pixels([head.at])[0], self._to_pixel_width(1.2, 1), color)
        for vehicle in scene.vehicles:
            length, heading = max(vehicle.length, 3 / self._px_per_m), math.radians(vehicle.angle)
            rear = vehicle.x - length * math.sin(heading), vehicle.y - length * math.cos(heading)
            body = self._to_pixels([rear, (vehicle.x, vehicle.y)])
            canvas.line(
                body, _select_color(vehicle), self._to_pixel_width(min(2.0, vehicle.length), 2)
            )
        return np.array(image)

    def _to_pixels(self, points: Iterable[Point]) -> list[Point]:
        (x0, y0), scale, middle = self._center, self._px_per_m, _SIZE_PX / 2
        return [(middle + (x - x0) * scale, middle - (y - y0) * scale) for x, y in points]

    def _to_pixel_width(self, width_m: float, min_px: int) -> int:
        return max(min_px, round(width_m * self._px_per_m))


def _select_color(vehicle: Vehicle) -> str | tuple[int, ...]:
    if vehicle.kind == "arrived":
        return _INACTIVE
    stops = np.linspace(0, _FREE_FLOW_SPEED, len(_SPEED_STOPS))
    by_speed = tuple(int(np.interp(vehicle.speed, stops, channel)) for channel in _SPEED_STOPS.T)
    return KIND_COLORS.get(vehicle.kind, by_speed)
