BIN := .venv/bin

.PHONY: stubs
stubs:
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=client --grpc_python_out=client \
		--plugin=$(BIN)/protoc-gen-mypy --mypy_out=quiet:client \
		--plugin=$(BIN)/protoc-gen-mypy_grpc --mypy_grpc_out=quiet:client proto/toolcell/v1/*.proto
