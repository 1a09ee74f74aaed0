"""What the stand-in offers: each name, and the keywords it takes.

test_standin.py checks every entry against the real CuPy. To use another function, add it here.
"""


def _table(*groups):
    return {name: frozenset(keys.split()) for names, keys in groups for name in names.split()}


def _words(text):
    return frozenset(text.split())


# The same objects in NumPy and CuPy.
SHARED = _words("""
    bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 intp uintp float16 float32 float64
    complex64 complex128 generic number integer inexact floating complexfloating dtype finfo iinfo
    issubdtype promote_types broadcast_shapes nan inf pi e newaxis
""")

UFUNCS = _words("""
    abs absolute add arctan arctan2 bitwise_and bitwise_or bitwise_xor cbrt ceil conj conjugate
    copysign cos divide divmod equal exp exp2 expm1 fabs floor floor_divide fmax fmin fmod frexp
    greater greater_equal hypot invert isfinite isinf isnan ldexp left_shift less less_equal log
    log10 log1p log2 logical_and logical_not logical_or logical_xor maximum minimum mod modf
    multiply negative nextafter not_equal positive power reciprocal remainder right_shift rint sign
    signbit sin sqrt square subtract tan tanh true_divide trunc
""")
UFUNC_KEYWORDS = _words("out dtype casting")

# These take no array.
CONSTRUCTORS = _table(
    ("empty zeros ones", "shape dtype order"),
    ("full", "shape fill_value dtype order"),
    ("eye", "M k dtype order"),
    ("identity", "dtype"),
    ("arange", "stop step dtype"),
    ("linspace logspace", "num endpoint dtype"),
    ("tri", "M k dtype"),
    ("triu_indices tril_indices", "k m"),
    ("diag_indices", "ndim"),
)

# These take an array, or a sequence of arrays, first.
FUNCTIONS = _table(
    ("empty_like zeros_like ones_like", "dtype order shape"),
    ("full_like", "fill_value dtype order shape"),
    ("all any max min amax amin nanmax nanmin ptp argmax argmin", "axis out keepdims"),
    ("sum prod mean nansum nanmean", "axis dtype out keepdims"),
    ("std var", "axis dtype out ddof keepdims"),
    ("median", "axis keepdims"),
    ("cumsum cumprod", "axis dtype out"),
    ("count_nonzero flip squeeze expand_dims repeat roll append", "axis"),
    ("take_along_axis put_along_axis partition argpartition", "axis"),
    ("take compress", "axis out"),
    ("sort argsort", "axis kind"),
    ("searchsorted", "side sorter"),
    ("unique", "return_index return_inverse return_counts axis"),
    ("bincount", "weights minlength"),
    ("concatenate stack", "axis out dtype"),
    ("split array_split", "axis"),
    ("diff", "n axis prepend append"),
    ("diagonal", "offset axis1 axis2"),
    ("trace", "offset axis1 axis2 dtype"),
    ("diag tril triu", "k"),
    ("reshape ravel copy unravel_index", "order"),
    ("transpose tensordot", "axes"),
    ("ascontiguousarray asfortranarray", "dtype"),
    ("clip", "a_min a_max out"),
    ("round around", "decimals out"),
    ("nan_to_num", "copy nan posinf neginf"),
    ("isclose allclose", "rtol atol equal_nan"),
    ("array_equal", "equal_nan"),
    ("isin", "invert"),
    ("matmul dot outer", "out"),
    ("copyto", "casting where"),
    ("vander", "N increasing"),
    ("where nonzero flatnonzero argwhere lexsort tile kron vdot inner real imag angle", ""),
    ("hstack vstack column_stack swapaxes moveaxis matrix_transpose fill_diagonal", ""),
    ("broadcast_to broadcast_arrays atleast_1d atleast_2d isposinf isneginf", ""),
)

METHODS = _table(
    ("all any max min argmax argmin", "axis out keepdims"),
    ("sum prod mean", "axis dtype out keepdims"),
    ("std var", "axis dtype out ddof keepdims"),
    ("cumsum cumprod", "axis dtype out"),
    ("astype", "dtype order copy"),
    ("copy ravel flatten reshape", "order"),
    ("squeeze repeat sort argsort", "axis"),
    ("take", "axis out"),
    ("diagonal trace", "offset axis1 axis2"),
    ("clip", "min max out"),
    ("round", "decimals"),
    ("view", "dtype"),
    ("conj conjugate transpose swapaxes dot fill nonzero searchsorted", ""),
)

# These read only shapes and types, and return host values.
INSPECTORS = _words("result_type can_cast iscomplexobj isrealobj shape ndim size may_share_memory")

# These write to their first argument.
IN_PLACE = _words("copyto put_along_axis fill_diagonal ndarray.fill ndarray.sort at")

# CuPy reads a size, or checks its input, on the host. So do `where` with one argument, `repeat`
# with an array of counts, and indexing with a mask. Thrust's sorts wait too.
WAITING = _words("""
    nonzero ndarray.nonzero flatnonzero argwhere compress unique bincount unravel_index
    triu_indices tril_indices sort ndarray.sort argsort ndarray.argsort lexsort
""")

# Any other new array is C-ordered, where NumPy's would follow its operands.
KEEPING_ORDER = _words("""
    array astype copy asfortranarray empty zeros ones full eye empty_like zeros_like ones_like
    full_like reshape geqrf gesvd gesvdBatched syevd syevdBatched trsm trsmBatched
""")

# CUDA's may be off in the last place even where the result is a whole number; `x ** 2` is a pow.
INEXACT = _words("pow rpow power exp2 log2")

SPECIAL = _words("""
    ndtr ndtri log_ndtr erf erfc erfinv erfcinv betainc betaincinv betaln gammaln gammainc gammaincc
    gammaincinv gammainccinv chdtr chdtrc chdtri fdtr fdtrc fdtri
""")

# What NumPy or SciPy has and CuPy lacks. The test of the real CuPy says when one has arrived.
LACKING = _words("""
    cupy.errstate cupy.vecdot cupy.matvec cupy.spacing cupy.block cupy.insert cupy.ma
    cupy.longdouble cupy.linalg.svdvals cupy.linalg.vector_norm cupy.linalg.matrix_norm
    cupyx.scipy.special.stdtr cupyx.scipy.special.stdtrit
""")
