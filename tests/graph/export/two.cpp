// Two models that differ in their weights alone.
#include <cassert>
#include <fstream>
#include <iterator>
#include <vector>

#include "thrice.h"
#include "twice.h"

static std::vector<char> contents(const char *path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

int main() {
    auto two = contents("twice.weights"), three = contents("thrice.weights");
    float x = 5, y = 0, z = 0;
    twice_sizes sizes{1};
    twice_inputs inputs{&x};
    twice_outputs outputs{&y};
    twice_plan plan;
    assert(twice_measure(&sizes, nullptr, &plan, nullptr) == TWICE_OK);
    std::vector<char> space(static_cast<size_t>(plan.workspace_bytes));
    assert(!twice_run(two.data(), two.size(), &sizes, &inputs, &outputs, space.data(), space.size(), nullptr));
    int mixed = twice_run(three.data(), three.size(), &sizes, &inputs, &outputs, space.data(), space.size(), nullptr);
    assert(mixed == TWICE_ERROR_WEIGHTS);

    thrice_sizes same{1};
    thrice_inputs in{&y};
    thrice_outputs out{&z};
    assert(!thrice_run(three.data(), three.size(), &same, &in, &out, space.data(), space.size(), nullptr));
    assert(y == 10 && z == 30);
}
