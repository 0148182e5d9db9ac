KIT := build/preshape-gpu-kit

.PHONY: gpu-kit test-rehearsals

# Jobs of up to 8 ranks with Inductor, and the kit's benchmark, are too slow for `make test`.
test-rehearsals: install
	SLOW_REHEARSALS=1 $(BIN)/pytest tests/tools/test_warm_hits.py tests/tools/test_kit.py

# The committed sources, the installed wheel and the third-party archives, GoogleTest among them.
gpu-kit: wheel
	rm -rf $(KIT) build/kit-configure && mkdir -p $(KIT)/source $(KIT)/archives
	git archive HEAD | tar -x -C $(KIT)/source
	cp tools/kit/*.py $(KIT)
	$(BIN)/pip install --quiet --no-index --no-deps --no-compile --target $(KIT)/site $(WHEEL)
	$(BIN)/cmake -G Ninja -B build/kit-configure --log-level WARNING -DPRESHAPE_BUILD_PP=OFF \
	  -DPRESHAPE_BUILD_TESTS=ON -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON \
	  -DPRESHAPE_SOURCES_DIR="$(CURDIR)/build/sources"
	cp -r build/sources/. $(KIT)/archives
	tar -czf $(KIT).tar.gz -C build $(notdir $(KIT))
	du -h $(KIT).tar.gz
