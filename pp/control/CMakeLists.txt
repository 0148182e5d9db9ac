file(GLOB files CONFIGURE_DEPENDS *.cpp)
add_library(preshape_control STATIC ${files})
target_link_libraries(preshape_control PUBLIC preshape_protocol)
target_compile_definitions(preshape_control PRIVATE ASIO_NO_DEPRECATED)
# The headers lie one folder deeper in the repository of Asio than in its package.
target_include_directories(preshape_control SYSTEM PRIVATE
  "${PRESHAPE_SOURCES_DIR}/asio/include" "${PRESHAPE_SOURCES_DIR}/asio/asio/include")
