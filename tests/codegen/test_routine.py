import numpy as np

from holdall.codegen import AddressOf, Builder, Job, Target, f32, generated, routine


class Numbers(Job):
    data = AddressOf(f32)


@routine
def add(k, place, terms):
    place[0] += sum(terms)


@generated
def add_thrice(k: Builder, spec: None, job: Numbers) -> None:
    for index, fixed in enumerate([1.0, 1.0, 2.0]):
        add(k, job.data + index, [job.data[3], fixed])


def test_a_routine_is_emitted_once_for_each_set_of_python_arguments():
    assert add_thrice.ir(None, Target.host()).count("define internal") == 2
    data = np.float32([0, 10, 20, 0.5])
    add_thrice.compiled(None).launch(Numbers.new(data=data.ctypes.data))
    assert data.tolist() == [1.5, 11.5, 22.5, 0.5]
