# Defines the targets ringway::ringway (shared) and ringway::static. The prefix may be moved.
if(NOT TARGET ringway::ringway)
  get_filename_component(_ringway_libdir "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
  get_filename_component(_ringway_includedir "${_ringway_libdir}/@LIBDIR_TO_PREFIX@/include" ABSOLUTE)
  if(NOT EXISTS "${_ringway_includedir}/ringway.h")
    # This file was found through a link into the prefix, such as /lib to /usr/lib.
    get_filename_component(_ringway_libdir "${_ringway_libdir}" REALPATH)
    get_filename_component(_ringway_includedir "${_ringway_libdir}/@LIBDIR_TO_PREFIX@/include" ABSOLUTE)
  endif()

  add_library(ringway::ringway SHARED IMPORTED)
  set_target_properties(ringway::ringway PROPERTIES
    IMPORTED_LOCATION "${_ringway_libdir}/libringway.so.@VERSION@"
    IMPORTED_SONAME "@SONAME@"
    INTERFACE_INCLUDE_DIRECTORIES "${_ringway_includedir}")

  # A shared object must outlive dlclose, as Ringway's threads do.
  string(REPLACE " " ";" _ringway_system_libraries "-Wl,-z,nodelete @SYSTEM_LIBRARIES@")
  add_library(ringway::static STATIC IMPORTED)
  set_target_properties(ringway::static PROPERTIES
    IMPORTED_LOCATION "${_ringway_libdir}/libringway.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_ringway_includedir}"
    INTERFACE_LINK_LIBRARIES "${_ringway_system_libraries}")

  unset(_ringway_libdir)
  unset(_ringway_includedir)
  unset(_ringway_system_libraries)
endif()
