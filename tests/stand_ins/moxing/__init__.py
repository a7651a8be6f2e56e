from moxing import file as file
