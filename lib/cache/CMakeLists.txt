find_package(OpenSSL REQUIRED)
kiln_component(kiln_cache USES kiln_support PRIVATE OpenSSL::Crypto)
