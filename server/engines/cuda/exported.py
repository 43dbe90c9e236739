"""Device memory that other processes can map.

It comes from CUDA's virtual memory API, which counts references across processes. So either side may end at any time,
which `cudaIpcGetMemHandle` does not allow.
"""

from contextlib import ExitStack

from cuda.bindings import driver

from convserve.server.engines.cuda.context import check

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def allocate_exported(ordinal: int, nbytes: int, cleanup: ExitStack) -> tuple[int, int]:
    """Returns the address, and a descriptor that the caller must close. `cleanup` gives up this process's mapping."""
    properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _DESCRIPTOR
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (properties.location, access.location):
        location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, ordinal
    handle = check(driver.cuMemCreate(nbytes, properties, 0))
    cleanup.callback(driver.cuMemRelease, handle)
    address = check(driver.cuMemAddressReserve(nbytes, 0, 0, 0))
    cleanup.callback(driver.cuMemAddressFree, address, nbytes)
    check(driver.cuMemMap(address, nbytes, 0, handle, 0))
    cleanup.callback(driver.cuMemUnmap, address, nbytes)
    check(driver.cuMemSetAccess(address, nbytes, [access], 1))
    return int(address), int(check(driver.cuMemExportToShareableHandle(handle, _DESCRIPTOR, 0)))
