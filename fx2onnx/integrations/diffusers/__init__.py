"""diffusers: the components of a pipeline's folder, laid out as optimum loads them."""
