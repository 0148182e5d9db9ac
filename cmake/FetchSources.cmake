# Unpacks the sources of the third-party libraries, which are compiled into preshape so that its
# binaries need only the C and C++ runtimes. Nothing here needs root.
#
# Each library ends up in ${PRESHAPE_SOURCES_DIR}/<name>. A folder that is already there is used as
# it is, which is also the way to build offline.

set(PRESHAPE_SOURCES_DIR "${PROJECT_BINARY_DIR}/sources"
    CACHE PATH "Where third-party sources are unpacked")

# Points `options` at a private apt state that lists the source packages of this system's mirror.
function(_preshape_apt_options options)
  set(${options} "" PARENT_SCOPE)
  set(state "${PRESHAPE_SOURCES_DIR}/apt")
  set(private
      -o "Dir::Etc::SourceList=${state}/sources.list" -o Dir::Etc::SourceParts=-
      -o "Dir::State::Lists=${state}/lists" -o "Dir::Cache=${state}/cache")
  find_program(PRESHAPE_APT apt-get)
  if(NOT PRESHAPE_APT OR NOT EXISTS /etc/os-release)
    return()
  endif()
  if(NOT EXISTS "${state}/ready")
    file(STRINGS /etc/os-release codename REGEX "^VERSION_CODENAME=")
    string(REPLACE "VERSION_CODENAME=" "" codename "${codename}")
    execute_process(
      COMMAND ${PRESHAPE_APT} indextargets --no-release-info
              --format "deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)" "Created-By: Packages"
      OUTPUT_VARIABLE lines ERROR_QUIET)
    string(REGEX MATCHALL "deb-src [^ ]+/(debian|ubuntu|ubuntu-ports)/ ${codename} [a-z]+" lines "${lines}")
    if(NOT lines)
      return()
    endif()
    list(REMOVE_DUPLICATES lines)
    list(JOIN lines "\n" lines)
    file(MAKE_DIRECTORY "${state}/lists/partial" "${state}/cache")
    file(WRITE "${state}/sources.list" "${lines}\n")
    execute_process(COMMAND ${PRESHAPE_APT} ${private} update
                    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
    if(failed)
      return()
    endif()
    file(TOUCH "${state}/ready")
  endif()
  set(${options} "${private}" PARENT_SCOPE)
endfunction()

# Takes `name` from the distribution's signed source package, or else from a release `tag` of its
# GitHub `repository`. A library that is all headers may name its -dev package as a fourth argument.
function(preshape_fetch name repository tag)
  set(destination "${PRESHAPE_SOURCES_DIR}/${name}")
  if(EXISTS "${destination}")
    return()
  endif()
  message(STATUS "Fetching ${name}")
  set(work "${destination}.download")
  file(REMOVE_RECURSE "${work}")
  file(MAKE_DIRECTORY "${work}")
  _preshape_apt_options(apt)
  if(apt AND ARGN)
    execute_process(COMMAND ${PRESHAPE_APT} -o "Dir::Cache=${work}" download ${ARGN}
                    WORKING_DIRECTORY "${work}" OUTPUT_QUIET ERROR_QUIET)
    file(GLOB package "${work}/*.deb")
    if(package)
      file(ARCHIVE_EXTRACT INPUT "${package}" DESTINATION "${work}")
    endif()
  elseif(apt)
    execute_process(COMMAND ${PRESHAPE_APT} ${apt} source --download-only ${name}
                    WORKING_DIRECTORY "${work}" OUTPUT_QUIET ERROR_QUIET)
  endif()
  file(GLOB archive "${work}/*.orig.tar.*" "${work}/data.tar.*")
  list(FILTER archive EXCLUDE REGEX "\\.asc$")
  if(NOT archive)
    set(archive "${work}/release.tar.gz")
    set(url "https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz")
    file(DOWNLOAD "${url}" "${archive}" STATUS status TLS_VERIFY ON)
    list(POP_FRONT status failed)
    if(failed)
      message(FATAL_ERROR "Cannot get ${name} through apt or from ${url} (${status}). "
                          "Unpack its sources in ${destination} and build again.")
    endif()
  endif()
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${work}/tree")
  file(GLOB top "${work}/tree/*")
  file(RENAME "${top}" "${destination}")
  file(REMOVE_RECURSE "${work}")
endfunction()
