"""Upright boxes and round bodies that slide, spin and fall, but never tip over.

numba compiles these loops, and renews its cache only when this file changes. So they call no
compiled function of another file.
"""

import math
from typing import Any

import numpy as np
from numba import njit

Body = Any  # one record of BODY

TICK = 0.02  # seconds
BOX, CYLINDER, SPHERE = range(3)
NO_BODY = -1

# What every body is asked comes first, to share a cache line.
BODY = np.dtype(
    [
        *[(name, "?") for name in ("on", "awake", "dynamic", "trigger", "sleeps", "falls")],
        ("form", "i1"),
        ("tag", "i1"),
        *[(name, "f8") for name in ("x", "z", "half_x", "half_z", "vx", "vz", "spin")],  # rad/s
        *[(name, "f8") for name in ("y", "half_y", "vy", "yaw")],  # degrees, to the right
        *[(name, "f8") for name in ("inverse_mass", "inverse_inertia", "drag", "angular_drag")],
        *[(name, "f8") for name in ("friction", "floor_friction", "restitution")],
        ("slides", "?"),
        # The solver's own. What the floor may take from the speed in this tick, and has taken:
        *[(name, "f8") for name in ("grip", "grip_x", "grip_z", "grip_spin")],
        ("landing", "f8"),  # the speed of a fall that has just ended, which adds to the friction
        ("under", "i4"),  # the body that it rests on or falls towards
        ("order", "i4"),  # its place among the bodies being solved, from 1
    ],
    align=True,
)
CONTACT = np.dtype(
    [
        *[(name, "i8") for name in ("a", "b")],
        *[(name, "f8") for name in ("nx", "nz", "x", "z", "gap")],  # the normal is from a to b
        *[(name, "f8") for name in ("approach", "impulse", "friction_impulse")],
    ]
)

# Unity's defaults.
_CONTACT_OFFSET = 0.01
_BOUNCE_THRESHOLD = 2.0
_MOST_SPIN = 7.0
_MOST_DEPENETRATION_SPEED = 10.0

_MOST_TRAVEL = 0.3  # in one substep
# The share of its base that a body needs beneath it. A square whose centre is over the very corner
# of another has a quarter, and a little less allows for rounding.
_LEAST_SUPPORT = 0.249
_ITERATIONS = 8
CHUNK = 8  # consecutive bodies share a bounding rectangle, so that a search can skip them at once
_STILL = 1e-3

compiled = njit(cache=True, error_model="numpy")
# Without the wrappers that Python would need to call it, a function compiles in half the time.
_inner = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@compiled
def drive(bodies: np.ndarray, moves: np.ndarray) -> None:
    """Give each area's first bodies [areas, agents, 3]: a push ahead, one right, then a turn."""
    for area in range(moves.shape[0]):
        for agent in range(moves.shape[1]):
            body = bodies[area, agent]
            sin, cos = _heading(body)
            body.vx += moves[area, agent, 0] * sin + moves[area, agent, 1] * cos
            body.vz += moves[area, agent, 0] * cos - moves[area, agent, 1] * sin
            body.yaw += moves[area, agent, 2]


@compiled
def simulate(
    bodies: np.ndarray,  # [areas, bodies]
    gravity: float,
    tick: int,
    touched: np.ndarray,  # [areas, bodies, bodies]: the last tick in which each pair touched
    begun: np.ndarray,  # takes rows of area, body, body
    contacts: np.ndarray,
    solved: np.ndarray,
    bounds: np.ndarray,  # [chunks, 4]: the least and most x, then z
    near: np.ndarray,
) -> int:
    """Advance by one tick, and return the number of pairs that began to touch."""
    count = 0
    for area in range(len(bodies)):
        own = bodies[area]
        moving, travel = _begin_tick(own, gravity, solved, bounds)
        substeps = min(int(travel / _MOST_TRAVEL) + 1, 8)
        seconds = TICK / substeps
        for substep in range(substeps):
            moving, found = _find_contacts(
                own, seconds, contacts, solved, moving, bounds, near, 2 * travel
            )
            for _ in range(_ITERATIONS if found else 1):
                for index in range(found):
                    _solve_contact(own, contacts[index], seconds)
                for index in range(moving):
                    _solve_floor(own[solved[index]])
            for index in range(found):
                contact = contacts[index]
                a, b = contact.a, contact.b
                if contact.impulse > 0 or contact.gap < _CONTACT_OFFSET:
                    if touched[area, a, b] < tick - 1 and count < len(begun):
                        begun[count, 0], begun[count, 1], begun[count, 2] = area, a, b
                        count += 1
                    touched[area, a, b] = touched[area, b, a] = tick
                    _bounce_and_separate(own[a], own[b], contact, seconds)
            for index in range(moving):
                _move(own, own[solved[index]], seconds, gravity, substep == substeps - 1)
    return count


@compiled
def is_clear(bodies: np.ndarray, probes: np.ndarray) -> bool:
    """Whether no body of an area overlaps the first probe (Physics.CheckBox)."""
    for index in range(len(bodies)):
        body = bodies[index]
        if body.on and _level(body, probes[0]) and _separation(body, probes[0])[0] < 0:
            return False
    return True


@compiled
def fill_grids(
    bodies: np.ndarray,
    channels: np.ndarray,  # by tag; negative for one that is not listed
    ahead: float,
    half_height: float,  # of a cell
    probes: np.ndarray,
    grids: np.ndarray,  # [areas, agents, channels, side, side] of zeros
) -> None:
    """Mark in each unit cell one body that overlaps it.

    As in Unity, each body's axis-aligned bounds have a point that is nearest to the cell's centre,
    and the body whose point is nearest to the grid's centre wins.
    """
    side, cell = grids.shape[3], probes[0]
    middle = (side - 1) / 2
    nearest = np.empty((side, side))
    cell.form, cell.half_x, cell.half_z = BOX, 0.5, 0.5
    for area in range(grids.shape[0]):
        for agent in range(grids.shape[1]):
            own = bodies[area, agent]
            sin, cos = _heading(own)
            spacing = 2 * own.half_x  # scaling an agent spreads its cells, without enlarging them
            centre_x, centre_z, cell.yaw = own.x + ahead * sin, own.z + ahead * cos, own.yaw
            nearest.fill(np.inf)
            for index in range(bodies.shape[1]):
                body = bodies[area, index]
                if index == agent or not body.on or channels[body.tag] < 0:
                    continue
                if abs(body.y - own.y) > body.half_y + half_height:
                    continue
                x, z = body.x - centre_x, body.z - centre_z
                half_x, half_z = _extent(body, 1.0, 0.0), _extent(body, 0.0, 1.0)
                row = middle - (x * cos - z * sin) / spacing
                column = middle + (x * sin + z * cos) / spacing
                rows = (_extent(body, cos, -sin) + 0.5) / spacing
                columns = (_extent(body, sin, cos) + 0.5) / spacing
                for r in range(max(math.ceil(row - rows), 0), min(math.ceil(row + rows), side)):
                    first = max(math.ceil(column - columns), 0)
                    for c in range(first, min(math.ceil(column + columns), side)):
                        cell_x = ((middle - r) * cos + (c - middle) * sin) * spacing
                        cell_z = ((c - middle) * cos - (middle - r) * sin) * spacing
                        cell.x, cell.z = centre_x + cell_x, centre_z + cell_z
                        near_x = max(x - half_x, min(cell_x, x + half_x))
                        near_z = max(z - half_z, min(cell_z, z + half_z))
                        if max(abs(near_x - cell_x), abs(near_z - cell_z)) > 0.71:
                            continue  # beyond the cell's corners, as most are for a slanting wall
                        distance = near_x * near_x + near_z * near_z
                        if distance < nearest[r, c] and _separation(body, cell)[0] < 0:
                            nearest[r, c] = distance
                            for channel in range(grids.shape[2]):
                                is_own = channel == channels[body.tag]
                                grids[area, agent, channel, r, c] = 255 * is_own


@_inner
def _begin_tick(
    bodies: np.ndarray, gravity: float, solved: np.ndarray, bounds: np.ndarray
) -> tuple[int, float]:
    """Apply drag and list the bodies that are awake. Returns their count and the longest travel."""
    moving, fastest = 0, 0.0
    for chunk in range(len(bounds)):
        left, right, back, front = np.inf, -np.inf, np.inf, -np.inf
        for index in range(chunk * CHUNK, min((chunk + 1) * CHUNK, len(bodies))):
            body = bodies[index]
            if not body.on:
                continue
            reach = body.half_x + body.half_z
            left, right = min(left, body.x - reach), max(right, body.x + reach)
            back, front = min(back, body.z - reach), max(front, body.z + reach)
            if body.dynamic and (body.awake or body.vx != 0 or body.vz != 0):
                kept = _renew_grip(body, gravity)
                body.vx, body.vz = body.vx * kept, body.vz * kept
                spin = body.spin * max(1 - body.angular_drag * TICK, 0.0)
                body.spin = max(-_MOST_SPIN, min(spin, _MOST_SPIN))
                fastest = max(fastest, body.vx * body.vx + body.vz * body.vz)
                solved[moving] = index
                moving += 1
        bounds[chunk, 0], bounds[chunk, 1] = left, right
        bounds[chunk, 2], bounds[chunk, 3] = back, front
    return moving, math.sqrt(fastest) * TICK


@_inner
def _renew_grip(body: Body, gravity: float) -> float:
    """Returns the share of its speed that drag leaves."""
    kept = max(1 - body.drag * TICK, 0.0)
    # Unity's recordings show twice the textbook friction, and before the drag.
    body.grip = 2 * body.floor_friction * (gravity * TICK + body.landing) * kept
    body.grip_x = body.grip_z = body.grip_spin = body.landing = 0.0
    return kept


@_inner
def _find_contacts(
    bodies: np.ndarray,
    seconds: float,
    contacts: np.ndarray,
    solved: np.ndarray,
    moving: int,
    bounds: np.ndarray,
    near: np.ndarray,
    slack: float,  # how far a body may have left its bounds
) -> tuple[int, int]:
    """List the contacts that moving bodies may make, and those woken. Returns both counts."""
    found = done = 0
    for index in range(moving):
        bodies[solved[index]].order = index + 1
    while done < moving:
        first = solved[done]
        a = bodies[first]
        done += 1
        a.under, support, covered = NO_BODY, 0.0, 0.0
        disturbs = a.vx != 0 or a.vz != 0 or a.vy != 0 or a.spin != 0
        for index in range(_find_near(bodies, first, bounds, slack, near)):
            second = near[index]
            b = bodies[second]
            level = _level(a, b)
            is_new = b.order == 0 or b.order > done
            if not level and b.y < a.y:
                top = b.y + b.half_y
                if top > support - _CONTACT_OFFSET and not b.trigger:
                    overlap = _overlap(a, b)
                    if overlap > 0 and top > support + _CONTACT_OFFSET:
                        a.under, support, covered = second, top, 0.0
                    covered += overlap
                continue
            if not (is_new and (level or disturbs)):
                continue
            gap, nx, nz, on_a = _separation(a, b)
            closing = max((a.vx - b.vx) * nx + (a.vz - b.vz) * nz, 0.0)
            margin = 2 * _CONTACT_OFFSET + closing * seconds if level else _MOST_TRAVEL
            if gap > (0.0 if a.trigger or b.trigger else margin):
                continue
            if b.dynamic and b.order == 0:
                solved[moving] = second
                moving += 1
                b.order = moving
            if level and found + 2 <= len(contacts):
                found = _add_contacts(bodies, first, second, gap, nx, nz, on_a, contacts, found)
        if covered < _LEAST_SUPPORT * 4 * a.half_x * a.half_z:
            a.under = NO_BODY
    return moving, found


@_inner
def _find_near(
    bodies: np.ndarray, first: int, bounds: np.ndarray, slack: float, near: np.ndarray
) -> int:
    """List the bodies that this one could reach in a substep, and return their count."""
    count, x, z = 0, bodies[first].x, bodies[first].z
    reach = radius(bodies[first]) + 2 * _MOST_TRAVEL
    far = reach + slack
    for chunk in range(len(bounds)):
        if (
            max(
                bounds[chunk, 0] - x,
                x - bounds[chunk, 1],
                bounds[chunk, 2] - z,
                z - bounds[chunk, 3],
            )
            > far
        ):
            continue
        for second in range(chunk * CHUNK, min((chunk + 1) * CHUNK, len(bodies))):
            b = bodies[second]
            dx, dz, most = b.x - x, b.z - z, reach + radius(b)
            near[count] = second
            count += (dx * dx + dz * dz < most * most) & b.on & (second != first)
    return count


@_inner
def radius(body: Body) -> float:
    """At least the distance to its corners, without a square root."""
    return max(body.half_x, body.half_z) + 0.42 * min(body.half_x, body.half_z)


@_inner
def _add_contacts(
    bodies: np.ndarray,
    first: int,
    second: int,
    gap: float,
    nx: float,
    nz: float,
    on_first: bool,
    contacts: np.ndarray,
    found: int,
) -> int:
    """One point for a round body. For boxes, the ends of b's edge where it faces a's side."""
    if not on_first:
        first, second, nx, nz = second, first, -nx, -nz
    a, b = bodies[first], bodies[second]
    for end in range(2 if b.form == BOX else 1):
        if b.form == BOX:
            sin, cos = _heading(b)
            across, along = nx * cos - nz * sin, nx * sin + nz * cos
            if abs(across) > abs(along):
                depth = math.copysign(b.half_x, across)
                x, z, ex, ez, half = b.x - depth * cos, b.z + depth * sin, sin, cos, b.half_z
            else:
                depth = math.copysign(b.half_z, along)
                x, z, ex, ez, half = b.x - depth * sin, b.z - depth * cos, cos, -sin, b.half_x
            width, slope = _extent(a, nz, -nx), ex * nz - ez * nx
            offset = (x - a.x) * nz - (z - a.z) * nx
            shift = (
                max(-width, min(offset + (2 * end - 1) * half * slope, width)) - offset
            ) / slope
            shift = max(-half, min(shift, half))
            x, z = x + shift * ex, z + shift * ez
            gap = (x - a.x) * nx + (z - a.z) * nz - _extent(a, nx, nz)
        else:
            x, z = b.x - b.half_x * nx, b.z - b.half_x * nz
        contact = contacts[found]
        contact.a, contact.b, contact.nx, contact.nz = first, second, nx, nz
        contact.x, contact.z, contact.gap = x, z, gap
        contact.impulse = contact.friction_impulse = 0.0
        contact.approach = -_response(a, b, contact, nx, nz)[0]
        found += 1
    return found


@_inner
def _solve_contact(bodies: np.ndarray, contact: Any, seconds: float) -> None:
    """Sequential impulses. The bodies may close the gap between them, and no more."""
    a, b, nx, nz = bodies[contact.a], bodies[contact.b], contact.nx, contact.nz
    if a.trigger or b.trigger:
        return
    speed, mass = _response(a, b, contact, nx, nz)
    total = max(contact.impulse - (speed + max(contact.gap, 0.0) / seconds) * mass, 0.0)
    if total == 0 and contact.impulse == 0 and contact.friction_impulse == 0:
        return
    _apply_impulse(a, b, contact, nx, nz, total - contact.impulse)
    contact.impulse = total
    # PhysX gives the whole friction to each of two anchors. A sphere's contact has only one.
    anchors = 1 if a.form == SPHERE or b.form == SPHERE else 2
    limit = anchors * (a.friction + b.friction) / 2 * total
    speed, mass = _response(a, b, contact, nz, -nx)
    total = max(-limit, min(contact.friction_impulse - speed * mass, limit))
    _apply_impulse(a, b, contact, nz, -nx, total - contact.friction_impulse)
    contact.friction_impulse = total


@_inner
def _solve_floor(body: Body) -> None:
    """Solved with the contacts, so that too weak a push moves nothing."""
    if not body.falls or (body.under == NO_BODY and body.y > body.half_y + _STILL):
        return
    if body.vy != 0:
        return
    x, z = body.grip_x + body.vx, body.grip_z + body.vz
    share = min(body.grip / max(math.sqrt(x * x + z * z), 1e-12), 1.0)
    body.grip_x, body.grip_z = share * x, share * z
    body.vx, body.vz = x - body.grip_x, z - body.grip_z
    if body.inverse_inertia > 0 and body.form != SPHERE:
        # At the corners: torque / inertia = (m grip r) / (m r² / 3).
        limit = 3 * body.grip / math.sqrt(body.half_x * body.half_x + body.half_z * body.half_z)
        spin = body.grip_spin + body.spin
        body.grip_spin = max(-limit, min(spin, limit))
        body.spin = spin - body.grip_spin


@_inner
def _bounce_and_separate(a: Body, b: Body, contact: Any, seconds: float) -> None:
    nx, nz, restitution = contact.nx, contact.nz, max(a.restitution, b.restitution)
    if restitution > 0 and contact.impulse > 0 and contact.approach > _BOUNCE_THRESHOLD:
        speed, mass = _response(a, b, contact, nx, nz)
        _apply_impulse(a, b, contact, nx, nz, (restitution * contact.approach - speed) * mass)
    inverse_mass = a.inverse_mass + b.inverse_mass
    if contact.gap < 0 and inverse_mass > 0 and not (a.trigger or b.trigger):
        shift = min(-contact.gap, _MOST_DEPENETRATION_SPEED * seconds) / 2 / inverse_mass
        back, on = shift * a.inverse_mass * a.slides, shift * b.inverse_mass * b.slides
        a.x, a.z, b.x, b.z = a.x - back * nx, a.z - back * nz, b.x + on * nx, b.z + on * nz
        if contact.gap < -_CONTACT_OFFSET:
            a.order, b.order = -a.dynamic, -b.dynamic  # keeps them awake


@_inner
def _move(bodies: np.ndarray, body: Body, seconds: float, gravity: float, last: bool) -> None:
    if body.slides:
        body.x, body.z = body.x + body.vx * seconds, body.z + body.vz * seconds
    elif last:
        # PhysX solves a frozen body as a free one, and then discards its velocity. So in Unity's
        # recordings a heavy agent goes through a light one.
        body.vx = body.vz = 0.0
    body.yaw += math.degrees(body.spin * seconds)
    if body.falls and last:
        ground = speed = 0.0
        if body.under != NO_BODY:
            under = bodies[body.under]
            ground, speed = under.y + under.half_y, under.vy
        body.vy = (body.vy - gravity * TICK) * max(1 - body.drag * TICK, 0.0)
        body.y += body.vy * TICK
        if body.y <= ground + body.half_y:
            body.landing = max(speed - body.vy - gravity * TICK, 0.0)
            body.y, body.vy = ground + body.half_y, speed
    if abs(body.vx) + abs(body.vz) + abs(body.vy) + abs(body.spin) > _STILL or body.order < 0:
        body.awake = True
    elif not last:
        body.awake = True  # it has yet to learn whether it falls
    elif body.sleeps:
        body.awake, body.vx, body.vz, body.spin, body.landing = False, 0.0, 0.0, 0.0, 0.0
        _renew_grip(body, gravity)
    body.order = 0


@_inner
def _response(a: Body, b: Body, contact: Any, x: float, z: float) -> tuple[float, float]:
    """Along a direction at a contact: b's speed relative to a, and the mass that resists."""
    arm_a = (contact.z - a.z) * x - (contact.x - a.x) * z
    arm_b = (contact.z - b.z) * x - (contact.x - b.x) * z
    speed = (b.vx - a.vx) * x + (b.vz - a.vz) * z + b.spin * arm_b - a.spin * arm_a
    turning = a.inverse_inertia * arm_a * arm_a + b.inverse_inertia * arm_b * arm_b
    return speed, 1 / max(a.inverse_mass + b.inverse_mass + turning, 1e-9)


@_inner
def _apply_impulse(a: Body, b: Body, contact: Any, x: float, z: float, size: float) -> None:
    x, z = x * size, z * size
    a.vx, a.vz = a.vx - a.inverse_mass * x, a.vz - a.inverse_mass * z
    b.vx, b.vz = b.vx + b.inverse_mass * x, b.vz + b.inverse_mass * z
    a.spin -= a.inverse_inertia * ((contact.z - a.z) * x - (contact.x - a.x) * z)
    b.spin += b.inverse_inertia * ((contact.z - b.z) * x - (contact.x - b.x) * z)


@_inner
def _separation(a: Body, b: Body) -> tuple[float, float, float, bool]:
    """Seen from above: the gap, its direction from a to b, and whether that is a's normal."""
    on_a = a.form == BOX or b.form != BOX
    if a.form == BOX and b.form == BOX:
        gap, nx, nz = _side_gap(a, b)
        other, x, z = _side_gap(b, a)
        return (gap, nx, nz, True) if gap >= other else (other, -x, -z, False)
    body, disc = (a, b) if on_a else (b, a)
    x, z = disc.x - body.x, disc.z - body.z
    gap = -disc.half_x
    if body.form == BOX:
        sin, cos = _heading(body)
        right, ahead = x * cos - z * sin, x * sin + z * cos
        out_x, out_z = abs(right) - body.half_x, abs(ahead) - body.half_z
        if out_x <= 0 and out_z <= 0:
            inside, nx, nz = _side_gap(body, disc)
            return (inside, nx, nz, True) if on_a else (inside, -nx, -nz, False)
        right, ahead = math.copysign(max(out_x, 0.0), right), math.copysign(max(out_z, 0.0), ahead)
        x, z = right * cos + ahead * sin, ahead * cos - right * sin
    else:
        gap -= body.half_x
    distance = math.sqrt(x * x + z * z)
    nx, nz = (x / distance, z / distance) if distance > 0 else (1.0, 0.0)
    return (gap + distance, nx, nz, True) if on_a else (gap + distance, -nx, -nz, False)


@_inner
def _side_gap(box: Body, other: Body) -> tuple[float, float, float]:
    """The widest gap between a side of the box and the other body, and that side's normal."""
    sin, cos = _heading(box)
    x, z = other.x - box.x, other.z - box.z
    right, ahead = x * cos - z * sin, x * sin + z * cos
    gap_x = abs(right) - box.half_x - _extent(other, cos, -sin)
    gap_z = abs(ahead) - box.half_z - _extent(other, sin, cos)
    if gap_x > gap_z:
        return (gap_x, cos, -sin) if right > 0 else (gap_x, -cos, sin)
    return (gap_z, sin, cos) if ahead > 0 else (gap_z, -sin, -cos)


@_inner
def _overlap(a: Body, b: Body) -> float:
    """The area that they share, seen from above. It is exact for boxes with parallel sides."""
    large, small = (a, b) if a.half_x + a.half_z > b.half_x + b.half_z else (b, a)
    sin, cos = _heading(large)
    x, z = small.x - large.x, small.z - large.z
    area = 4 * small.half_x * small.half_z
    for half, dx, dz in (large.half_x, cos, -sin), (large.half_z, sin, cos):
        centre, extent = x * dx + z * dz, _extent(small, dx, dz)
        area *= max(min(centre + extent, half) - max(centre - extent, -half), 0.0) / (2 * extent)
    return area


@_inner
def _extent(body: Body, x: float, z: float) -> float:
    """How far the body reaches from its centre in a direction."""
    if body.form != BOX:
        return body.half_x
    sin, cos = _heading(body)
    return body.half_x * abs(x * cos - z * sin) + body.half_z * abs(x * sin + z * cos)


@_inner
def _level(a: Body, b: Body) -> bool:
    return abs(a.y - b.y) < a.half_y + b.half_y - _CONTACT_OFFSET


@_inner
def _heading(body: Body) -> tuple[float, float]:
    if body.yaw == 0:
        return 0.0, 1.0
    return math.sin(math.radians(body.yaw)), math.cos(math.radians(body.yaw))
