"""Graph rewrites that know no device: constant folding, layout, batch-norm folding, fusion and vmap."""
