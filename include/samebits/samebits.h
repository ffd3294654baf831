// The whole public API.
#pragma once

// IWYU pragma: begin_exports
#include "samebits/attention.h"
#include "samebits/call.h"
#include "samebits/conv.h"
#include "samebits/dtype.h"
#include "samebits/embedding.h"
#include "samebits/error.h"
#include "samebits/execution.h"
#include "samebits/gdn.h"
#include "samebits/gemm.h"
#include "samebits/grouped_gemm.h"
#include "samebits/kernels.h"
#include "samebits/merged_gemm.h"
#include "samebits/moe.h"
#include "samebits/quantize.h"
#include "samebits/rope.h"
#include "samebits/route.h"
#include "samebits/rows.h"
#include "samebits/runtime.h"
#include "samebits/scan.h"
#include "samebits/self_test.h"
#include "samebits/tensor.h"
#include "samebits/text.h"
// IWYU pragma: end_exports
