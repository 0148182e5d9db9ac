#pragma once

#include <cstddef>
#include <cstdint>

/// The part of LibTorch's stable C ABI that the extension calls, as of 2.10. It is declared here so
/// that building needs no PyTorch. tests/plugin/stable_abi_check.cpp holds it to PyTorch's headers.
/// Each function returns 0 on success.
extern "C" {

struct AtenTensorOpaque;
struct StableListOpaque;
struct StringOpaque;
struct TorchLibraryOpaque;

int32_t aoti_torch_library_init_fragment(const char*, const char*, uint32_t, TorchLibraryOpaque**);
int32_t aoti_torch_library_init_impl(const char*, const char*, const char*, uint32_t,
                                     TorchLibraryOpaque**);
int32_t aoti_torch_library_def(TorchLibraryOpaque*, const char*);
int32_t torch_library_impl(TorchLibraryOpaque*, const char*,
                           void (*)(uint64_t*, uint64_t, uint64_t), uint64_t);

int32_t torch_new_list_reserve_size(size_t, StableListOpaque**);
int32_t torch_list_size(StableListOpaque*, size_t*);
int32_t torch_list_get_item(StableListOpaque*, size_t, uint64_t*);
int32_t torch_list_push_back(StableListOpaque*, uint64_t);
int32_t torch_delete_list(StableListOpaque*);

int32_t torch_new_string_handle(const char*, size_t, StringOpaque**);
int32_t torch_string_length(StringOpaque*, size_t*);
int32_t torch_string_c_str(StringOpaque*, const char**);
int32_t torch_delete_string(StringOpaque*);

int32_t aoti_torch_get_data_ptr(AtenTensorOpaque*, void**);
int32_t aoti_torch_get_numel(AtenTensorOpaque*, int64_t*);
int32_t aoti_torch_delete_tensor_object(AtenTensorOpaque*);
}
