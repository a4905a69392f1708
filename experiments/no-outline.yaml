# `robust` without `remix` and `outline`, whose outputs resemble cartoons and sketches.
recipe: robust
primitives:
  kinds: [warp, curve, filter, smooth, ripple, overlay]
  depth: 2.25
