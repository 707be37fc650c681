// A C++ program that CMake builds, with DLPack's own header and both libraries.
#include <dlpack.h>

#include <hostgather_backend.h>

#include <thread>
#include <vector>

#include "check.h"

static hg_view view_of(const DLTensor &tensor) {
    hg_view view{};
    view.size = sizeof view;
    OK(hg_view_from_dlpack(&tensor, &view));
    return view;
}

int main() {
    const DLDevice host{kDLCPU, 0};
    const DLDataType f16{kDLFloat, 16, 1}, f32{kDLFloat, 32, 1}, i64{kDLInt, 64, 1};

    // The last two columns of {{0, 1, 2}, {0, 0.5, -2}}.
    uint16_t halves[] = {0, 0x3C00, 0x4000, 0, 0x3800, 0xC000};
    int64_t shape[] = {2, 2}, strides[] = {3, 1}, transposed[] = {1, 2}, numbers[] = {1, 0};
    int deleted = 0;
    DLManagedTensorVersioned managed{{1, 0},
                                     &deleted,
                                     [](auto *self) { ++*static_cast<int *>(self->manager_ctx); },
                                     DLPACK_FLAG_BITMASK_READ_ONLY,
                                     {halves, host, 2, f16, shape, strides, 2}};
    hg_table *table;
    OK(hg_table_from_dlpack(&managed, nullptr, &table));

    hg_gather_options options{};
    options.size = sizeof options;
    options.dtype = HG_FLOAT32;
    const hg_view ids = view_of({numbers, host, 1, i64, shape, nullptr, 0});
    std::vector<std::thread> threads;
    for (int i = 0; i < 4; i++)
        threads.emplace_back([&] {
            std::vector<float> rows(5, 9);
            hg_view out = view_of({rows.data(), host, 2, f32, shape, strides, 0});
            OK(hg_table_gather(table, &ids, &out, &options));
            CHECK((rows == std::vector<float>{0.5, -2, 9, 1, 2}));
        });
    for (auto &thread : threads) thread.join();

    std::vector<float> row(2);
    hg_view scalar = view_of({numbers, host, 0, i64, nullptr, nullptr, 8});
    hg_view out = view_of({row.data(), host, 1, f32, shape, nullptr, 0});
    OK(hg_table_gather(table, &scalar, &out, &options));
    CHECK((row == std::vector<float>{1, 2}));
    FAILS(hg_table_write(table, &scalar, &out, nullptr), HG_READ_ONLY, "read-only");
    CHECK(deleted == 0);
    OK(hg_table_close(table));
    CHECK(deleted == 1);

    CHECK(!strcmp(view_of({nullptr, {kDLCUDA, 1}, 0, f32, nullptr, nullptr, 0}).device, "cuda:1"));
    managed.dl_tensor.strides = transposed;
    FAILS(hg_table_from_dlpack(&managed, nullptr, &table), HG_INVALID_ARGUMENT, "contiguous");
    managed.dl_tensor.dtype.lanes = 2;
    FAILS(hg_table_from_dlpack(&managed, nullptr, &table), HG_WRONG_DTYPE, "x 2");
    managed.version.major = 2;
    FAILS(hg_table_from_dlpack(&managed, nullptr, &table), HG_INVALID_ARGUMENT, "DLPack 2");
    CHECK(deleted == 4);

    hg_array *array;
    DLManagedTensorVersioned *exported;
    OK(hg_array_copy_of(&ids, nullptr, &array));
    FAILS(hg_array_into_dlpack(array, nullptr), HG_INVALID_ARGUMENT, "null");
    OK(hg_array_into_dlpack(array, &exported));
    const DLTensor &tensor = exported->dl_tensor;
    CHECK(exported->version.major == 1 && tensor.device.device_type == kDLCPU && tensor.dtype.bits == 64);
    CHECK(tensor.ndim == 1 && tensor.shape[0] == 2 && !memcmp(tensor.data, numbers, sizeof numbers));
    exported->deleter(exported);
}
