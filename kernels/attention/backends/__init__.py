"""The attention back ends. A pass gets one, which knows how that pass is cut up among its kernels."""
