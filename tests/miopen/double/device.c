#include "double.h"

#include <hip/hip_version.h>
#include <stdio.h>

enum { PROCESSORS = 104, WAVEFRONT = 64, LOCAL_BYTES = 65536, MOST_THREADS = 1024 };

const char *architecture(void) { return setting("HIP_DOUBLE_ARCHITECTURE", "gfx90a:sramecc+:xnack-"); }

static int devices(void) { return atoi(setting("HIP_DOUBLE_DEVICES", "1")); }

static hipError_t require(int device) {
    return !devices() ? hipErrorNoDevice : device == 0 ? hipSuccess : hipErrorInvalidDevice;
}

hipError_t hipInit(unsigned flags) { return require(0); }

hipError_t hipSetDevice(int device) { return require(device); }

hipError_t hipGetLastError(void) { return sticky_error; }

const char *hipGetErrorString(hipError_t error) { return "see the HIP double's faults"; }

hipError_t hipGetDevice(int *device) {
    *device = 0;
    return require(0);
}

hipError_t hipGetDeviceCount(int *count) {
    *count = devices();
    return require(0);
}

hipError_t hipRuntimeGetVersion(int *version) {
    *version = HIP_VERSION;
    return hipSuccess;
}

hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t device) {
    *bytes = total_bytes();
    return require(device);
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
    *properties = (hipDeviceProp_t){
        .name = "Simulated AMD GPU",
        .totalGlobalMem = total_bytes(),
        .sharedMemPerBlock = LOCAL_BYTES,
        .warpSize = WAVEFRONT,
        .maxThreadsPerBlock = MOST_THREADS,
        .multiProcessorCount = PROCESSORS,
        /* No real device is there, whose utilisation would be reported. */
        .pciDomainID = 0xffff,
    };
    snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s", architecture());
    return require(device);
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
    switch (attribute) {
    case hipDeviceAttributeMultiprocessorCount: *value = PROCESSORS; break;
    case hipDeviceAttributeMaxSharedMemoryPerBlock: *value = LOCAL_BYTES; break;
    case hipDeviceAttributeWarpSize: *value = WAVEFRONT; break;
    case hipDeviceAttributeMaxGridDimX: *value = INT32_MAX; break;
    case hipDeviceAttributeCooperativeLaunch: *value = 0; break;
    default: return fault(hipErrorInvalidValue, "device attribute %d is not simulated", attribute);
    }
    return require(device);
}
