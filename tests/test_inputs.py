"""Every form of input gives the same answer, and bad input a clear error."""

import numpy as np
import pytest

import ivfkit
from tests.reference import X, assert_same, normal

WHOLE = np.round(X[:200] * 10).clip(-100, 100)


class OnlyDlpack:
    def __init__(self, array):
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


def _arrow(rows):
    pa = pytest.importorskip("pyarrow")
    return pa.chunked_array([pa.array(rows[:7].tolist()), pa.array(rows[7:].tolist())])


def _unaligned(rows):
    return np.frombuffer(b"\0" + rows.tobytes(), np.float32, offset=1).reshape(rows.shape)


FORMS = {
    "float64": lambda rows: rows.astype(np.float64),
    "int8": lambda rows: rows.astype(np.int8),
    "int64": lambda rows: rows.astype(np.int64),
    "long double": lambda rows: rows.astype(np.longdouble),
    "big-endian": lambda rows: rows.astype(">f4"),
    "by column": np.asfortranarray,
    "strided": lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
    "reversed": lambda rows: rows[::-1].copy()[::-1],
    "unaligned": _unaligned,
    "lists": np.ndarray.tolist,
    "DLPack": OnlyDlpack,
    "bfloat16": lambda rows: rows.astype(pytest.importorskip("ml_dtypes").bfloat16),
    "data frame": lambda rows: pytest.importorskip("pandas").DataFrame(rows),
    "column of vectors": lambda rows: pytest.importorskip("pandas").Series(list(rows)),
    "Arrow lists": _arrow,
    "Arrow table": lambda rows: pytest.importorskip("pyarrow").table({f"c{i}": c for i, c in enumerate(rows.T)}),
}


def assert_like_plain_rows(given, device):
    expected, index = ivfkit.build(WHOLE, device="cpu"), ivfkit.build(given, device=device)
    assert_same(index.search(given, nprobe=2), expected.search(WHOLE, nprobe=2))
    np.testing.assert_array_equal(index.get(range(200)), WHOLE)
    labels = [ivfkit.KMeans(4, random_state=0, max_iter=3, device=device).fit_predict(rows) for rows in (given, WHOLE)]
    np.testing.assert_array_equal(*labels)


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_input(device, form):
    assert_like_plain_rows(FORMS[form](WHOLE.copy()), device)


@pytest.mark.optin
def test_pytorch_tensors(device):
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(WHOLE)
    for given in (tensor, tensor.bfloat16(), tensor.clone().requires_grad_(), tensor.T.contiguous().T):
        assert_like_plain_rows(given, device)
    assert ivfkit.build(tensor, torch.arange(200) + 5, device=device).search(tensor[3], 1).ids.item() == 8


@pytest.mark.optin
def test_jax_arrays(device):
    jax, jnp = pytest.importorskip("jax"), pytest.importorskip("jax.numpy")
    with jax.default_device(jax.devices("cpu")[0]):
        assert_like_plain_rows(jnp.asarray(WHOLE), device)
        assert_like_plain_rows(jnp.asarray(WHOLE, jnp.bfloat16), device)


@pytest.mark.optin
def test_a_pytorch_tensor_just_written_on_a_side_stream():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a real GPU")
    index, source = ivfkit.build(WHOLE, device="cuda"), torch.from_numpy(WHOLE).cuda()
    queries = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        queries.copy_(source)
        found = index.search_exact(queries.bfloat16().requires_grad_(), 1)
    assert found.ids.get()[:, 0].tolist() == list(range(200))


def test_results_live_where_the_input_lives(device, cupy):
    rows = cupy.asarray(WHOLE.astype(np.float64))
    index, model = ivfkit.build(rows, device=device), ivfkit.KMeans(3, random_state=0, device=device).fit(rows)
    found = index.search(rows, nprobe=2)
    results = [*found, found.rows_scanned, *index.search_radius(rows[:3], 5), index.get(cupy.arange(3))]
    results += [
        ivfkit.train_centroids(rows, device=device),
        model.labels_,
        model.cluster_centers_,
        model.transform(rows),
    ]
    assert all(isinstance(result, cupy.ndarray) for result in results)
    assert_same([part.get() for part in found], index.search(WHOLE, nprobe=2))
    np.testing.assert_array_equal(model.labels_.get(), model.predict(WHOLE))


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e17, "1e16"), (1e300, "1e16")])
@pytest.mark.parametrize("row", [3, 900])
def test_a_bad_value_names_its_row_and_changes_nothing(device, little_scratch, value, cause, row):
    rows = X.astype(np.float64)
    rows[row, 5] = value
    index, model = ivfkit.build(X[:100], device=device), ivfkit.KMeans(2, device=device).fit(X[:100])
    before = (*index.search_exact(X[:5]), model.cluster_centers_, model.labels_)
    calls = (
        model.fit,
        model.predict,
        model.score,
        ivfkit.MiniBatchKMeans(device=device).fit,
        index.add,
        index.search,
        index.tune,
    )
    for call in (*calls, lambda x: ivfkit.build(x, nlist=1, device=device), lambda x: index.upsert(x, range(1000))):
        with pytest.raises(ValueError, match=f"row {row} .*{cause}"):
            call(rows)
    assert_same((*index.search_exact(X[:5]), model.cluster_centers_, model.labels_), before)
    assert index.add(X[0]).tolist() == [100]


def test_data_too_small_to_measure_is_refused_but_tiny_components_are_not(device):
    for call in (ivfkit.build, ivfkit.IVFIndex, lambda x, device: ivfkit.KMeans(device=device).fit(x)):
        for rows in (X * np.float32(1e-25), X.astype(np.float64) * 1e-60):
            with pytest.raises(ValueError, match=r"1e-15|merge"):
                call(rows, device=device)
    rows = X[:100].copy()
    rows[:, 0] = 1e-42
    assert ivfkit.build(rows, device=device).get(range(100)).tobytes() == rows.tobytes()


@pytest.mark.parametrize(
    "rows",
    [1e9 + np.array([[0.0], [1], [10], [11]]), 1e6 + normal(300, 8).astype(float), 2**40 + np.arange(50)[:, None]],
)
def test_wide_input_that_rounding_would_ruin_is_refused(device, rows):
    with pytest.raises(ValueError, match="subtract the mean"):
        ivfkit.build(rows, device=device)
    index = ivfkit.IVFIndex(rows[:1].astype(np.float32), device=device)
    with pytest.raises(ValueError, match="subtract the mean"):
        index.add(rows)
    assert len(index) == 0 and index.search(rows).ids.shape == (len(rows), 10)


def test_ordinary_wide_input_is_accepted():
    random = np.random.default_rng(0)
    for rows in (
        random.random((1, 4)),
        np.repeat(random.random((5, 4)), 50, axis=0),
        np.full((50, 3), 0.1),
        random.random((5000, 1)),
    ):
        assert len(ivfkit.build(rows)) == len(rows)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.search(X[:, :5]), "16 dimensions, not 5"),
        (lambda index: index.search(X[None]), "shape"),
        (lambda index: index.search([[1] * 16, [2] * 15]), "row 1 has 15"),
        (lambda index: index.search(X.astype(complex)), "real numbers"),
        (lambda index: index.search([["a"] * 16]), "real numbers"),
        (lambda index: index.search(np.ma.masked_less(X, 0)), "masked"),
        (lambda index: index.search(X, 0), "k must be at least 1"),
        (lambda index: index.search(X, 1.5), "k must be an integer"),
        (lambda index: index.search(X, nprobe=0), "nprobe"),
        (lambda index: index.search(X, recall=95), "at most 1"),
        (lambda index: index.search(X, nprobe=1, recall=0.9), "not both"),
        (lambda index: index.search_radius(X, np.nan), "NaN"),
        (lambda index: ivfkit.build(X, metric="l1"), "'l2', 'cosine', 'ip'"),
        (lambda index: ivfkit.build(X, device="gpu"), "cuda:N"),
        (lambda index: ivfkit.build(X[:0]), "no rows"),
        (lambda index: ivfkit.build(np.zeros((1, 65_537))), "65,536"),
        (lambda index: ivfkit.IVFIndex(np.zeros((2, 3)), metric="cosine"), "centroid 0 is zero"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(ivfkit.build(X))
